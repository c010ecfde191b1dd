"""MPI on local nodes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import clustersession as cs
from tests.engines import mpi_processes, open_mpi, python_27
from tests.integration.helpers import PATIENCE, printed, ranks_when, write
from tests.isolation import is_running, until


@pytest.fixture(scope="module")
def _pair(home):
    with cs.start(cs.Local(gpus=0), nodes=2, ranks_per_node=2, warm=False) as session:
        yield session


@pytest.fixture
def pair(_pair):
    _pair.scale(2, timeout=PATIENCE)
    yield _pair
    for job in _pair.jobs():
        job.cancel(timeout=PATIENCE)
    assert mpi_processes(_pair) == []


@pytest.fixture(params=[4, 5])
def env(request):
    return open_mpi(request.param)


def sums(mishap=None):
    """As text, so that the ranks need nothing of this module."""
    return write(
        "sums.py",
        f"""
        import os, signal, sys, time
        import clustersession as cs
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        print(f"{{world.rank}}/{{world.size}} in attempt", os.environ["CLUSTERSESSION_ATTEMPT"])
        for step in range(10**9):
            cs.report(step, total=world.allreduce(world.rank))
            if step == 3 and world.rank == 2:
                {mishap}
            time.sleep(0.01)
        """,
    )


def test_a_function_returns_in_mpis_rank_order(pair, env):
    def ask():
        from mpi4py import MPI

        return MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(1), MPI.get_vendor()[1][0]

    version = 5 if "MPI4PY_LIBMPI" in env else 4
    job = pair.run(ask, runtime="mpi", env=env)
    assert job.wait(PATIENCE) == [(rank, 4, version) for rank in range(4)]


def test_each_rank_has_its_row_load_and_log_at_every_size(pair, env):
    job = pair.run(sums(), runtime="mpi", env=env)
    job.wait_for(step=1, timeout=PATIENCE)
    assert list(ranks_when(pair, 4)["rank"]) == [0, 1, 2, 3]
    until(lambda: set(pair.metrics().query(f"job == {job.id}")["rank"]) == {0, 1, 2, 3})
    assert printed(job, rank=3) == ["3/4 in attempt 1"]
    first = mpi_processes(pair)
    assert len(first) >= 5

    pair.scale(3, timeout=PATIENCE)
    job.wait_for(log="^5/6 in attempt 2", timeout=PATIENCE)
    assert not any(is_running(process.pid) for process in first)
    pair.kill(pair.nodes().node[0], timeout=PATIENCE)  # which has mpirun
    job.wait_for(log="^3/4 in attempt 3", timeout=PATIENCE)
    until(lambda: set(job.history().query("attempt == 3").total) == {6})


def test_why_names_a_killed_rank_and_the_job_starts_again(pair, env):
    job = pair.run(sums(), runtime="mpi", env=env)
    job.wait_for(step=1, timeout=PATIENCE)
    victim = ranks_when(pair, 4).iloc[3]
    os.kill(victim.pid, signal.SIGKILL)
    job.wait_for(log="in attempt 2", timeout=PATIENCE)
    why = job.why()
    assert (why.kind, why.rank, why.node, why.exit_code) == ("killed", 3, victim.node, -9)
    assert "SIGKILL" in why.summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishap", "kind", "words"),
    [
        ("1 / 0", "exception", "raised ZeroDivisionError"),
        ("sys.exit(3)", "exit", "exited with status 3"),
        ("world.Abort(7)", "exit", "exited with status 7"),
        ("os._exit(0)", "collective_timeout", "finished while other ranks still needed it"),
    ],
)
def test_a_rank_that_gives_up_fails_the_job(pair, env, mishap, kind, words):
    job = pair.run(sums(mishap), runtime="mpi", env=env)
    with pytest.raises(cs.JobFailed, match=words):
        job.wait(PATIENCE)
    assert (job.why().kind, job.why().rank, job.attempt) == (kind, 2, 1)


def test_a_python_command_that_raises_does_not_hang_in_finalisation(pair):
    job = pair.run([sys.executable, sums("1 / 0")], runtime="mpi", env=open_mpi(4))
    with pytest.raises(cs.JobFailed, match=r"Rank 2 .* raised ZeroDivisionError"):
        job.wait(PATIENCE)


def test_a_killed_daemon_restarts_the_job(pair):
    job = pair.run(sums(), runtime="mpi", env=open_mpi(4))
    job.wait_for(step=1, timeout=PATIENCE)
    next(process for process in mpi_processes(pair) if process.name() == "orted").kill()
    job.wait_for(log="in attempt 2", timeout=PATIENCE)
    assert job.why().rank is None
    assert job.why().summary.startswith("mpi-daemon on node-")


def test_ranks_can_still_communicate_when_they_are_asked_to_stop(pair):
    script = write(
        "last.py",
        """
        import signal, time
        from mpi4py import MPI
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
        MPI.COMM_WORLD.barrier()
        print("working")
        while not asked:
            time.sleep(0.01)
        time.sleep(3)  # longer than a rank outlives its daemon
        print("saved by", MPI.COMM_WORLD.allreduce(1))
        """,
    )
    job = pair.run(script, runtime="mpi", env=open_mpi(4), grace=PATIENCE)
    job.wait_for(log="working", timeout=PATIENCE)
    job.cancel(timeout=PATIENCE)
    assert printed(job, grep="saved") == ["saved by 4"] * 4


def test_an_old_python_runs_without_our_code(pair):
    script = write("old.py", "import os; print 'rank', os.environ['OMPI_COMM_WORLD_RANK']")
    job = pair.run(script, runtime="mpi", env=open_mpi(4), python=python_27())
    job.wait(PATIENCE)
    assert printed(job, rank=3) == ["rank 3"]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ("HYDRA build details:", "mpirun belongs to MPICH. Only Open MPI 4 and 5"),
        ("Intel(R) MPI Library for Linux* OS, Version 2021.9", "belongs to Intel MPI"),
        ("mpirun (Open MPI) 3.1.6", "belongs to Open MPI 3.1.6"),
        ("Something else", "--version` says 'Something else'"),
        (None, "there is no mpirun on its PATH"),
    ],
)
def test_another_mpi_is_named(pair, answer, words):
    if answer:
        write("mpirun", f"#!/bin/sh\necho '{answer}'\n").chmod(0o755)
    job = pair.run(["/bin/sh", "-c", "echo ran"], runtime="mpi", env={"PATH": Path.cwd()})
    with pytest.raises(cs.JobFailed, match=words):
        job.wait(PATIENCE)
    assert (job.why().kind, job.why().rank, printed(job)) == ("cannot_start", None, [])


def test_a_program_that_loads_another_mpi_is_refused(pair):
    subprocess.run(["cc", "-shared", "-o", "libmpi.so.12", write("empty.c", "")], check=True)
    script = write(
        "other.py", "import ctypes, time; ctypes.CDLL('./libmpi.so.12'); time.sleep(600)"
    )
    with pytest.raises(cs.JobFailed, match=r"libmpi\.so\.12, of MPICH"):
        pair.run(script, runtime="mpi", env=open_mpi(4)).wait(PATIENCE)


def test_ranks_at_a_breakpoint_are_resumed_beside_another_job(pair):
    script = write("stops.py", "from mpi4py import MPI\nbreakpoint()\nMPI.COMM_WORLD.barrier()")
    jobs = [pair.run(script, runtime="mpi", nodes=1, env=open_mpi(4)) for _ in range(2)]
    until(lambda: (pair.ranks().state == "breakpoint").sum() == 4)
    for job in jobs:
        job.resume(PATIENCE)
        assert job.wait(PATIENCE) == [None, None]
