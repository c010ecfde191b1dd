"""python -m tests.benchmarks [NAME ...], on a machine that is otherwise idle."""

import os
import sys
import tempfile

import clustersession as cs
from tests.benchmarks import local
from tests.isolation import leave_the_network

leave_the_network()
chosen = [b for b in local.BENCHMARKS if b.__name__ in sys.argv or len(sys.argv) == 1]
with tempfile.TemporaryDirectory() as folder:
    os.environ["CLUSTERSESSION_HOME"] = folder
    os.chdir(folder)
    with cs.start(cs.Local(gpus=0), nodes=3, env={"OMP_NUM_THREADS": 1}) as session:
        for benchmark in chosen:
            benchmark(session)
