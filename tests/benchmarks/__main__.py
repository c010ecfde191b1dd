"""python -m tests.benchmarks [NAME ...], on a machine that is otherwise idle.

Inside the test bed or the Kubernetes bed it runs their benchmarks, and elsewhere the local ones.
"""

import os
import sys
import tempfile

import clustersession as cs
from tests.benchmarks import (
    cells,
    checkpoints,
    cluster,
    exchanges,
    files,
    floods,
    local,
    pages,
    pods,
    rays,
    scale,
    sharding,
    spares,
    trainers,
    values,
    why,
)
from tests.isolation import leave_the_network


def chosen(benchmarks):
    return [b for b in benchmarks if b.__name__ in sys.argv or len(sys.argv) == 1]


with tempfile.TemporaryDirectory() as folder:
    os.environ["CLUSTERSESSION_HOME"] = folder
    os.chdir(folder)
    if "TESTBED_DIR" in os.environ:
        for benchmark in chosen((*cluster.BENCHMARKS, *files.BENCHMARKS, *rays.BENCHMARKS)):
            benchmark()
        sys.exit()
    if "KUBEBED_DIR" in os.environ:
        for benchmark in chosen(pods.BENCHMARKS):
            benchmark()
        sys.exit()
    leave_the_network()
    with_own_sessions = (scale, exchanges, trainers, sharding, spares, values)
    for benchmark in chosen(each for module in with_own_sessions for each in module.BENCHMARKS):
        benchmark()
    on_three_nodes = (local, checkpoints, cells, pages, why, floods)
    if wanted := chosen(each for module in on_three_nodes for each in module.BENCHMARKS):
        with cs.start(cs.Local(gpus=0), nodes=3, env={"OMP_NUM_THREADS": 1}) as session:
            for benchmark in wanted:
                benchmark(session)
