import os
import shutil
import tempfile
from pathlib import Path

import pytest

import clustersession as cs
from tests.isolation import processes_with, until


@pytest.fixture(scope="module", autouse=True)
def home():
    """Each module has its own state, and must leave no process, socket or shared memory."""
    folder = Path(tempfile.mkdtemp(prefix="cs-", dir="/tmp"))  # short, for the sockets' sake
    shared_memory = set(Path("/dev/shm").glob("*"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLUSTERSESSION_HOME", str(folder / "home"))
        patch.setenv("CLUSTERSESSION_TMP", str(folder))
        yield folder / "home"
        for session in cs.sessions():
            session.stop(timeout=120)
    try:
        until(lambda: not processes_with("CLUSTERSESSION_TMP", folder), 10)
    finally:
        for process in processes_with("CLUSTERSESSION_TMP", folder):
            process.kill()
    left = [p.name for p in (folder / f"clustersession-{os.getuid()}").glob("*")]
    assert [name for name in left if not name.startswith("bundle-")] == []
    # The OpenMP of conda's torch leaves a file there for each process that is killed.
    assert {p for p in Path("/dev/shm").glob("*") if "__KMP_" not in p.name} <= shared_memory
    assert "".join(log.read_text() for log in folder.glob("home/**/controller.log")) == ""
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def _warm_session(home):
    with cs.start(cs.Local(gpus=0), nodes=3, name="warm") as session:
        yield session


@pytest.fixture
def trio(_warm_session):
    """Three nodes with torch imported, shared by a module's tests because that takes seconds."""
    _warm_session.scale(3, timeout=120)
    yield _warm_session
    for job in _warm_session.jobs():
        job.cancel(timeout=120)


@pytest.fixture
def light():
    """Three nodes of a test's own, for programs without torch."""
    with cs.start(cs.Local(gpus=0), nodes=3, warm=False) as session:
        yield session
