"""SIGTERM and SIGHUP make a controller leave. Only `stop` and the user's limits end a session."""

import os
import signal

import pytest

import clustersession as cs
from tests.integration.helpers import FOREVER, controller_pid, messages, ranks_when
from tests.isolation import until


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_the_next_client_adopts_the_job_of_a_controller_that_was_told_to_end(number):
    with cs.start(cs.Local(gpus=0), warm=False) as session:
        job = session.run(FOREVER)
        before, folder = list(ranks_when(session, 1).pid), session._async._connection.folder
        os.kill(controller_pid(session), number)
        until(lambda: not folder.owner().is_alive)
        assert not folder.has_ended
        assert (job.state, job.attempt, list(session.ranks().pid)) == ("running", 1, before)
        assert len(messages(session, "adopted")) == 1
