"""An interrupted start leaves nothing, whenever the interrupt comes."""

import signal
import subprocess
import sys

import pytest

import clustersession as cs
from clustersession.api import blocking
from clustersession.history.sessions import newest
from tests.integration.helpers import PATIENCE, messages
from tests.isolation import until

NEVER_READY = "sleep 600"
# A test run in the background inherits an ignored SIGINT.
MAIN = (
    "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
    "import clustersession.__main__"
)


def start_up(name):
    argv = ["up", "--name", name, "--no-warm", "--setup", NEVER_READY]
    return subprocess.Popen([sys.executable, "-c", MAIN, *argv], stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("moment", ["folder", "controller", "node"])
def test_ctrl_c_stops_the_session_and_says_so(moment):
    up = start_up(moment)
    until(lambda: newest(moment))
    if moment != "folder":
        until(newest(moment).owner)
    if moment == "node":
        until(lambda: messages(cs.attach(moment), "node_requested"))
    up.send_signal(signal.SIGINT)
    said = up.communicate(timeout=PATIENCE)[1]
    assert (up.returncode, newest(moment).has_ended) == (130, True)
    assert f"interrupted, so session {moment!r} is being stopped" in said


def test_the_session_stops_even_if_the_client_does_not_live_to_see_to_it():
    up = start_up("twice")
    owner = until(lambda: newest("twice") and newest("twice").owner())
    subprocess.run(["kill", "-STOP", str(owner.pid)], check=True)
    up.send_signal(signal.SIGINT)
    until(lambda: newest("twice").is_abandoned)
    up.kill()
    up.communicate()
    subprocess.run(["kill", "-CONT", str(owner.pid)], check=True)
    until(lambda: newest("twice").has_ended)


def test_an_interrupt_just_before_the_session_is_returned(monkeypatch):
    def interrupted(wrapped):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(blocking, "Session", interrupted)
        with pytest.raises(KeyboardInterrupt):
            cs.start(cs.Local(gpus=0), name="late", warm=False)
    assert newest("late").has_ended
