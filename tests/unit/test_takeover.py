"""A controller on another host may be writing while its files are copied, and a copy may fail."""

import json
import shutil

import pytest

from clustersession.history import takeover
from clustersession.history.sessions import Owner, SessionFolder
from clustersession.protocol import codec


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(takeover, "_PATIENCE_SECONDS", 0)
    (tmp_path / "logs").mkdir()
    for name in ("logs/000000.log", "history.sqlite"):
        (tmp_path / name).write_text("1")
    owner = Owner(1, "another-host", "", 1, 0.0, "")
    (tmp_path / "owner-1.json").write_text(json.dumps(codec.encode(owner, [])))
    return SessionFolder(tmp_path)


def test_the_copies_fit_each_other_though_the_last_controller_wrote_in_between(folder, monkeypatch):
    paths, copy = (folder.path / "logs/000000.log", folder.path / "history.sqlite"), shutil.copy

    def copy_and_then_write(source, target):
        copy(source, target)
        monkeypatch.setattr(shutil, "copy", copy)
        for path in paths:
            path.write_text("12")

    monkeypatch.setattr(shutil, "copy", copy_and_then_write)
    takeover.wait_for_predecessor(folder)
    assert [path.read_text() for path in paths] == ["12", "12"]
    assert not list(folder.path.glob("*.new"))


def test_the_next_controller_copies_if_a_successor_died_before_it_could(folder, monkeypatch):
    history = folder.path / "history.sqlite"
    monkeypatch.setattr("socket.gethostname", lambda: "this-host")
    died = Owner(2, "this-host", "", 1, 0.0, "")
    folder.owner_path(2).write_text(json.dumps(codec.encode(died, [])))
    with history.open("a") as frozen:
        takeover.wait_for_predecessor(folder)
        frozen.write("late")
    assert history.read_text() == "1"
