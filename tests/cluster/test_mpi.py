"""MPI between hosts."""

from pathlib import Path

import numpy as np
import pytest

import clustersession as cs
from tests.cluster.bed import HOSTS, bed, host_of, provider
from tests.engines import MPI_PROCESSES, compiled, open_mpi
from tests.integration.helpers import PATIENCE, PROGRAMS, printed, ranks_when, train_on
from tests.isolation import until
from tests.programs import mpi_training


def daemons(hosts=HOSTS):
    lines = [line for host in hosts for line in bed("ps", host).splitlines()]
    return [line for line in lines if any(name in line for name in MPI_PROCESSES)]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "version", "victim"), [("ssh", 4, 0), ("slurm", 5, 1)])
def test_training_ends_with_the_plain_weights_though_a_node_crashes(kind, version, victim):
    env = open_mpi(version)
    with cs.start(provider(kind), nodes=2, ranks_per_node=2, warm=False) as s:
        job = s.run(PROGRAMS / "mpi_training.py", runtime="mpi", env=env, max_restarts=0)
        train_on(job)
        crashed = host_of(s, f"node-{victim}")
        bed("crash", crashed)
        until(lambda: f"node-{victim}" not in list(s.ranks().node))
        ranks_when(s, 4, attempt=2)
        train_on(job)
        assert daemons([host_of(s, ranks_when(s, 4).node[3])])
        Path("stop").touch()
        job.wait(PATIENCE)
        assert daemons(set(HOSTS) - {crashed}) == []
        bed("boot", crashed)
    steps, weights = mpi_training.load()
    assert np.allclose(weights, mpi_training.plain(steps), rtol=0, atol=1e-12)
    assert not printed(job, rank=3)[-1].endswith("at step 0")


@pytest.mark.parametrize(("kind", "version"), [("slurm", 4), ("command", 5)])
def test_a_c_program_goes_on_after_a_crash_and_why_names_a_killed_rank(kind, version):
    env = open_mpi(version)
    program = compiled(PROGRAMS / "mpi_sums.c", env)
    with cs.start(provider(kind), nodes=2, ranks_per_node=2, warm=False, auto_replace=False) as s:
        job = s.run([program], runtime="mpi", env=env, nodes=(1, 2), max_restarts=0)
        job.wait_for(log="^rank 3 of 4, 2 on its node, sum 6$", timeout=PATIENCE)
        bed("on", host_of(s, "node-1"), "kill", "-9", ranks_when(s, 4).pid[2])
        with pytest.raises(cs.JobFailed, match="Rank 2 on node-1 died of SIGKILL"):
            job.wait(PATIENCE)
        assert (job.why().kind, job.why().rank, job.why().node) == ("killed", 2, "node-1")
        assert daemons() == []

        job = s.run([program], runtime="mpi", env=env, nodes=(1, 2), max_restarts=0)
        job.wait_for(log="^rank 3 of 4", timeout=PATIENCE)
        crashed = host_of(s, "node-1")
        bed("crash", crashed)
        job.wait_for(log="^rank 1 of 2, 2 on its node, sum 1$", timeout=PATIENCE)
        Path("stop").touch()
        job.wait(PATIENCE)
        bed("boot", crashed)
