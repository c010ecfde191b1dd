"""Finished jobs leave the scheduler's state, and users see no difference."""

import os
import signal

import pytest

import clustersession as cs
from clustersession.scheduler.jobs import FINISHED_JOBS_KEPT
from tests.integration.helpers import PATIENCE, controller_pid, printed


def test_an_archived_job_keeps_its_result_logs_and_diagnosis():
    with cs.start(cs.Local(gpus=0), warm=False) as session:
        first = session.run(lambda: print("early") or 7)
        failed = session.run(["false"])
        later = [session.run(["true"]) for _ in range(FINISHED_JOBS_KEPT + 2)]
        later[-1].wait(PATIENCE)
        os.kill(controller_pid(session), signal.SIGKILL)
        first.cancel()
        with pytest.raises(cs.BadInput, match="already ended"):
            first.pause()
        assert session.run(["true"]).id == len(later) + 3
    assert [job.id for job in session.jobs()] == list(range(1, len(later) + 4))
    assert (first.wait(), printed(first)) == ([7], ["early"])
    assert (failed.state, failed.why().exit_code) == ("failed", 1)
