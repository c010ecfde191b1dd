import contextlib
import getpass
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import clustersession as cs
from tests.cluster.bed import FOLDER, HOSTS, PRIVATE, bed, leftovers, output, queue
from tests.cluster.cloud import moto_with_hosts
from tests.isolation import processes_with, until


@pytest.fixture(autouse=True)
def _tidy(tmp_path, monkeypatch):
    with tidy_bed(tmp_path, monkeypatch):
        yield


@contextlib.contextmanager
def tidy_bed(tmp_path, monkeypatch):
    """After every test the queue is empty, and no process or file of ours is left on any node."""
    if not FOLDER.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "run it through tests/cluster/in-bed"
        )
    home = tmp_path / ".home"
    monkeypatch.setenv("CLUSTERSESSION_HOME", str(home))
    monkeypatch.chdir(tmp_path)
    yield
    is_clear = False
    try:
        bed("heal")
        for session in cs.sessions():
            session.stop(timeout=120)
        for host in HOSTS:
            if subprocess.run(["testbed", "on", host, "true"], check=False).returncode:
                bed("boot", host)
        is_clear = until(lambda: not queue() and not leftovers(), 30)
        until(lambda: not processes_with("CLUSTERSESSION_HOME", home), 30)
        assert "".join(log.read_text() for log in home.glob("**/*controller.log")) == ""
    finally:
        if not is_clear:
            _clear_the_bed()
        until(lambda: output("sinfo", "--noheader", "--partition=main", "--format=%t") == "idle\n")


def _clear_the_bed():
    """Ends what a test has left, so that one failure does not become many."""
    print("Left:", queue("%i %T %N"), leftovers())
    output("scancel", "--user=root")
    for host in leftovers():
        bed("crash", host)
        bed("boot", host)


@pytest.fixture
def cloud(_tidy, monkeypatch, tmp_path):
    """EC2, with real hosts. After the test, nothing that a session made is left in it."""
    with moto_with_hosts(monkeypatch, tmp_path) as cloud:
        yield cloud
        cloud.hooks.clear()
        for session in cs.sessions():
            session.stop(timeout=120)
        until(lambda: not cloud.owned(), 60)
        until(lambda: not processes_with("CLUSTERSESSION_HOME", tmp_path / ".home"), 60)


@pytest.fixture
def unshared(monkeypatch):
    """The test runs in a folder that only the login host has."""
    folder = Path(tempfile.mkdtemp(dir=PRIVATE))
    monkeypatch.chdir(folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def person(monkeypatch):
    """Types `answer` at every prompt, as in a notebook, and remembers what was `asked`."""

    class Person:
        def __init__(self):
            self.asked, self.answer = [], ""

        def __call__(self, prompt):
            self.asked.append(prompt)
            return self.answer

    monkeypatch.setattr(getpass, "getpass", Person())
    return getpass.getpass
