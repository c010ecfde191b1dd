"""Which open files hold up a planned restart."""

import os

import pytest

from clustersession.agent import saves


@pytest.fixture
def watch(tmp_path):
    for name in ("job", "node"):
        (tmp_path / name).mkdir()
    return saves.SaveWatch(f"{tmp_path}/job", f"{tmp_path}/node", started_at=0)


@pytest.mark.parametrize(("folder", "is_save"), [("job", True), ("node", False)])
def test_shared_memory_in_the_nodes_folder_is_no_save(watch, tmp_path, folder, is_save):
    with open(tmp_path / folder / "segment", "wb", buffering=0) as file:
        file.write(b"\0")
        assert watch.is_saving([os.getpid()]) is is_save


def test_a_file_that_is_written_in_place_is_no_save_for_long(watch, tmp_path, monkeypatch):
    with open(tmp_path / "job" / "replay.npy", "wb", buffering=0) as file:
        file.write(b"\0")
        assert watch.is_saving([os.getpid()])
        monkeypatch.setattr(saves, "_DOUBTFUL_SECONDS", 0)
        os.pwrite(file.fileno(), b"\1", 0)
        assert not watch.is_saving([os.getpid()])
        file.write(b"\0")
        assert watch.is_saving([os.getpid()])
