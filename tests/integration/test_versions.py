"""What an earlier release stored opens whole, and another version's session says what to do."""

import ast
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import clustersession as cs
from clustersession.client import profiles
from clustersession.history.sessions import newest
from tests.integration.helpers import FOREVER, PATIENCE, controller_pid, printed, ranks_when
from tests.isolation import is_running, until

STORED = sorted(Path(__file__).parents[1].glob("stored/format-*"))


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def stored(request, monkeypatch):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    monkeypatch.setenv("CLUSTERSESSION_HOME", os.path.abspath("home"))


def test_a_stored_session_opens_whole(stored):
    session = cs.attach("stored")
    talk, function, killed = session.jobs()
    assert (session.state, talk.state, killed.state) == ("stopped", "succeeded", "failed")
    assert printed(talk, rank=1) == ["step 0", "step 1", "step 2"]
    assert list(talk.logs(grep="warn").stream) == ["stderr"] * 2
    assert sorted(talk.history().loss) == [1 / 3, 1 / 3, 0.5, 0.5, 1, 1]
    assert function.wait() == [{"rank": 0}, {"rank": 1}]
    assert (killed.why().kind, killed.why().rank) == ("killed", 1)
    assert session.metrics().query("job == 3").rss_bytes.min() > 0
    assert list(session.events().kind)[-1] == "stopped"
    subprocess.run([sys.executable, "-m", "clustersession", "report", "-o", "r.html"], check=True)
    assert killed.why().summary in Path("r.html").read_text()


def test_a_stored_checkpoint_resumes_and_a_stored_profile_reads(stored):
    resume = (
        "from tests.stored.make import train; "
        "print(train(5, checkpoint='checkpoints', resume='always')); print(train(5))"
    )
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    ran = subprocess.run(
        [sys.executable, "-c", resume], env=env, check=True, stdout=subprocess.PIPE
    )
    resumed, whole = map(ast.literal_eval, ran.stdout.decode().splitlines()[-2:])
    assert resumed == ([3, 4], pytest.approx(whole[1], abs=1e-12))
    assert profiles.resolve("big", {}) == (cs.Slurm(time="2h", gpus=4), {"nodes": 3})


def test_a_later_format_is_named_and_hides_no_other_session(stored):
    shutil.copytree("home/sessions/stored", "home/sessions/later")
    path = Path("home/sessions/later/1/session.json")
    path.write_text(json.dumps({"format": 99, "version": "9.0"}))
    assert [session.name for session in cs.sessions()] == ["stored"]
    with pytest.raises(cs.ClusterError, match=r"written by clustersession 9\.0.*Upgrade"):
        cs.attach("later")


def other_release(name, *edits):
    """Starts a job from a copy of the package, with these changes."""
    shutil.copytree(Path(cs.__file__).parent, "other/clustersession")
    for file, old, new in (("__init__.py", f'"{cs.__version__}"', '"0.0.1"'), *edits):
        path = Path("other/clustersession", file)
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    code = f"import clustersession as cs; cs.start(name={name!r}, warm=False).run({FOREVER})"
    subprocess.run([sys.executable, "-c", code], cwd="other", check=True)


def test_an_earlier_releases_session_works_and_says_how_to_get_a_call_that_it_lacks():
    other_release("earlier", ("protocol/requests.py", " | TakeStacks", ""))
    session = cs.attach("earlier")
    before = ranks_when(session, 1).pid[0]
    with pytest.raises(cs.ClusterError, match=f"0.0.1.*kill -KILL {controller_pid(session)}"):
        session.job().stacks()
    os.kill(controller_pid(session), signal.SIGKILL)
    assert "rank 0" in session.job().stacks().lower()
    assert ranks_when(session, 1).pid[0] == before
    session.stop(timeout=PATIENCE)


def test_a_session_with_another_protocol_is_left_alone_and_can_be_stopped_as_it_says():
    other_release("foreign", ("protocol/frames.py", "\nVERSION = ", "\nVERSION = 100 + "))
    pid = newest("foreign").owner().pid
    with pytest.raises(cs.ClusterError, match=f"use clustersession 0.0.1 .*`kill {pid}`"):
        cs.attach("foreign")
    os.kill(pid, signal.SIGTERM)
    until(lambda: not is_running(pid))
    assert cs.attach("foreign").job().state == "cancelled"
