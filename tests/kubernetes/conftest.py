import os
import tempfile
from pathlib import Path

import pytest

import clustersession as cs
from tests.isolation import processes_with, until
from tests.kubernetes import bed
from tests.kubernetes.engines import engine_with_image


@pytest.fixture(scope="session")
def token():
    if not bed.FOLDER.exists():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("run it through tests/kubernetes/kubebed")
    return bed.prepare()


@pytest.fixture(autouse=True)
def _tidy(token, tmp_path, monkeypatch):
    """Each test is the user with the shipped Role. After it, no pod and no process is left."""
    home = tmp_path / ".home"
    monkeypatch.setenv("CLUSTERSESSION_HOME", str(home))
    monkeypatch.setenv("KUBECONFIG", str(bed.log_in(tmp_path, token)))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    yield
    bed.log_in(tmp_path, token)
    for session in cs.sessions():
        session.stop(timeout=120)
    if left := list(bed.pods()):
        bed.admin("delete", "pods", "--all", "--now")
    assert left == []
    until(lambda: not processes_with("CLUSTERSESSION_HOME", home), 30)
    assert "".join(log.read_text() for log in home.glob("**/*controller.log")) == ""


@pytest.fixture
def on_volume(_tidy, monkeypatch):
    """The test runs in a folder that pods share with it, if they mount the volume."""
    folder = Path(tempfile.mkdtemp(dir=bed.VOLUME))
    folder.chmod(0o777)
    monkeypatch.chdir(folder)


@pytest.fixture(scope="module", params=["docker", "podman"])
def engine(request, token, tmp_path_factory):
    with engine_with_image(request.param, tmp_path_factory.mktemp(request.param)):
        yield request.param
