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
from tests.integration.helpers import printed

STORED = sorted(Path(__file__).parents[1].glob("stored/format-*"))
LAST_RELEASE = "46bd298"
COUNT = ["sh", "-c", "echo 1; sleep 600"]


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
    report = report_on(session, killed)
    assert killed.why().summary in report
    assert "<td>node-1</td><td>now released</td>" in report
    assert session.history().groupby("job").size()[1] == 6


def report_on(session, job):
    options = ["-s", session.name, "--job", str(job.id), "-o", "r.html"]
    subprocess.run([sys.executable, "-m", "clustersession", "report", *options], check=True)
    return Path("r.html").read_text()


def test_stored_tensors_roles_and_cells_open_whole(stored):
    session = cs.attach("varied")
    tensor, roles, cell, *many = session.jobs()
    [result] = tensor.wait()
    assert (result.shape, result.sum()) == ((1 << 18,), 1 << 18)
    assert printed(roles, role="worker") == ["worker/0"]
    assert (cell.name, cell.wait(), list(cell.history().loss)) == ("cell 2", [7], [0.5])
    assert [job.state for job in many] == ["succeeded"] * 10
    assert "from a cell" in list(session.logs().text)
    for job, runtime in ((roles, "roles"), (cell, "cells")):
        report = report_on(session, job)
        assert f"on {runtime}" in report
        assert "hunter22" not in report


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
    assert [session.name for session in cs.sessions()] == ["stored", "varied"]
    with pytest.raises(cs.ClusterError, match=r"written by clustersession 9\.0.*Upgrade"):
        cs.attach("later")


@pytest.fixture
def last_release(tmp_path):
    """Runs code with the package as it was released, which the git history has."""
    archive = ["git", "-C", Path(__file__).parents[2], "archive", LAST_RELEASE, "clustersession"]
    found = subprocess.run(archive, capture_output=True, check=False)
    if found.returncode and not os.environ.get("CI"):
        pytest.skip("needs a clone with its history")
    (folder := tmp_path / "release").mkdir()
    subprocess.run(["tar", "x", "-C", folder], input=found.stdout, check=True)

    def run(code):
        argv = [sys.executable, "-c", f"import clustersession as cs; {code}"]
        return subprocess.check_output(argv, cwd=folder, text=True)

    return run


def test_a_live_session_of_the_last_release_trains_on_through_the_upgrade(last_release):
    rank = last_release(
        f"s = cs.start(cs.Local(gpus=0), name='earlier', warm=False); job = s.run({COUNT}); "
        "job.wait_for(log='1'); print(s.ranks().pid[0])"
    )
    try:
        with pytest.raises(cs.ClusterError, match=r"0\.1\.0.*training goes on.*second environment"):
            cs.attach("earlier")
        listed = subprocess.check_output([sys.executable, "-m", "clustersession", "ls"], text=True)
        assert "earlier" in listed
        os.kill(newest("earlier").owner().pid, signal.SIGKILL)  # as the changelog says
        assert last_release("print(cs.attach('earlier').ranks().pid[0])") == rank
    finally:
        last_release("cs.attach('earlier').stop()")
    job = cs.attach("earlier").job()
    assert (job.state, job.attempt, printed(job)[:1]) == ("cancelled", 1, ["1"])
