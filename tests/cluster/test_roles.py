"""Parameter servers between hosts."""

import os
from pathlib import Path

import pytest

import clustersession as cs
from tests.cluster.bed import PRIVATE, bed, host_of, provider
from tests.engines import tensorflow_python
from tests.integration.helpers import PATIENCE, PROGRAMS, printed, ranks_when, write
from tests.isolation import until

FLAGS = [
    "--job_name={role}",
    "--task_index={index}",
    "--ps_hosts={ps_hosts}",
    "--worker_hosts={worker_hosts}",
    "--tracker={scratch}",
]
FITTED = ["fitted 3.00 -1.00"] * 2


@pytest.mark.slow
def test_tensorflow_trains_twice_in_a_row_and_again_when_a_server_is_killed():
    python = tensorflow_python()

    def run():
        roles = cs.Roles(ps=2, worker=2)
        return s.run(PROGRAMS / "tensorflow_ps.py", runtime=roles, args=FLAGS, python=python)

    with cs.start(provider("ssh"), nodes=3, warm=False) as s:
        Path("stop").touch()
        job = run()
        job.wait(2 * PATIENCE)
        assert (job.attempt, printed(job, grep="^fitted")) == (1, FITTED)

        Path("stop").unlink()
        job = run()
        until(lambda: len(printed(job, grep="^training on .*ps/task:0 .*ps/task:1")) == 2, 240)
        server = ranks_when(s, 4).set_index("role").loc["ps/1"]
        bed("on", host_of(s, server.node), "kill", "-9", server.pid)
        ranks_when(s, 4, attempt=2)
        assert job.why().summary.startswith("ps/1 on node-1 died of SIGKILL.")
        Path("stop").touch()
        job.wait(2 * PATIENCE)
        assert (job.attempt, printed(job, grep="^fitted")) == (2, FITTED)
    assert not list(Path().glob(".scratch*"))


def test_scratch_is_shared_or_refused_where_the_jobs_folder_is_only_copied(unshared):
    script = write(
        "meet.py",
        """
        import os, sys, time
        scratch, index = sys.argv[1:]
        os.mkdir(f"{scratch}/{index}")
        while len(os.listdir(scratch)) < 2:
            time.sleep(0.01)
        print(scratch)
        """,
    )
    with cs.start(provider("ssh"), nodes=2, warm=False) as s:
        job = s.run(script, runtime=cs.Roles(worker=2), args=["{scratch}", "{index}"])
        job.wait(PATIENCE)
        [scratch] = set(printed(job))
        assert scratch.startswith(os.environ["HOME"])

        roles = cs.Roles(worker=2, scratch=PRIVATE / "own")
        job = s.run(script, runtime=roles, args=["{scratch}", "{index}"])
        with pytest.raises(cs.JobFailed, match=f"worker/1 on node-1 .* not share {PRIVATE}/own"):
            job.wait(PATIENCE)
