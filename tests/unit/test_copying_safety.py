"""What a fetch must not damage, and what must not hold it up."""

import asyncio
import os
from pathlib import Path

import pytest

from clustersession.files import collecting
from clustersession.files.hosts import FileError, LocalHost, local
from clustersession.host import open_files
from clustersession.model.errors import ClusterError
from clustersession.protocol.operations import ReadChunks
from clustersession.transport.remote.reading import ChunkReader
from tests.unit.test_copying import CutLink, collect, files, stage, synchroniser, write


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("home")


class BusyWriter(LocalHost):
    """A process that has outlived its job adds to a file just before some number of reads."""

    def __init__(self, writes):
        super().__init__()
        self.writes = writes

    def send(self, operation):
        if isinstance(operation, ReadChunks) and self.writes:
            self.writes -= 1
            write("node-0/busy", Path("node-0/busy").read_text() + "x")
        super().send(operation)


@pytest.mark.parametrize(("how", "behind_link"), [("in place", "tuned"), ("by rename", "base")])
def test_a_result_goes_through_the_users_link_only_if_the_script_wrote_through_it(how, behind_link):
    os.symlink(write("models/base", "base").absolute(), "home/model")
    stage("node-0")
    if how == "in place":
        write("node-0/model", "tuned")
    else:
        write("node-0/draft", "tuned").replace("node-0/model")
    collect("node-0")
    assert (files("home"), files("models")) == ({"model": "tuned"}, {"base": behind_link})


def test_a_link_that_outputs_left_out_leads_no_later_file_out_of_the_relay():
    choice = {"outputs": ("model",), "relay_bytes": 100}
    write("elsewhere/file", "own")
    stage("node-0")
    os.symlink(os.path.abspath("elsewhere"), "node-0/out")
    collect("node-0", **choice)
    os.unlink("node-0/out")
    write("node-0/out/file", "job")
    collect("node-0", **choice)
    stage("node-1")
    assert (files("elsewhere"), files("node-1")) == ({"file": "own"}, {"out/file": "job"})


def test_a_read_error_leaves_no_hole_for_a_resumed_fetch_to_miss(monkeypatch):
    def fail_once(self, path, offset, *rest):
        if offset == 2 << 20:
            raise OSError(5, "Input/output error")
        return read(self, path, offset, *rest)

    read, data = ChunkReader._read, os.urandom(8 << 20)
    stage("node-0")
    write("node-0/model", data)
    write("node-0/z", bytes(12 << 20))
    with monkeypatch.context() as patched:
        patched.setattr(ChunkReader, "_read", fail_once)
        with pytest.raises(ClusterError, match="dropped"):
            collect("node-0", host=CutLink(reads=8))
    collect("node-0")
    is_whole = Path("home/model").read_bytes() == data
    assert is_whole


def test_a_file_that_never_stands_still_after_its_job_is_named_and_not_waited_for():
    stage("node-0")
    write("node-0/model", "1")
    write("node-0/busy", "x")
    with pytest.raises(FileError, match="busy: it changed whenever"):
        collect("node-0", host=BusyWriter(writes=100), ended=True)
    assert files("home") == {"model": "1"}
    collect("node-0", host=BusyWriter(writes=1), ended=True)
    assert files("home") == files("node-0")


def test_the_last_whole_checkpoint_stays_when_the_one_that_follows_it_is_torn():
    stage("node-0")
    write("node-0/ckpt-1", "whole")
    collect("node-0", running=True)
    os.unlink("node-0/ckpt-1")
    open_files.record_saves("node-0", 1, [str(write("node-0/ckpt-2", "half").resolve())])
    collect("node-0")
    stage("node-0")
    assert files("node-0") == {"ckpt-1": "whole"}


def test_a_file_that_is_open_for_the_whole_run_does_not_hold_back_its_folder_for_ever(monkeypatch):
    async def fetch():
        selection = collecting.Selection("s-1", running=True)
        await home.collect("node-0", local(os.path.abspath("node-0")), selection)

    stage("node-0")
    home, folder = synchroniser(), write("node-0/out/ckpt", "whole").parent
    with open(folder / "metrics.h5", "wb", buffering=0) as metrics:
        metrics.write(b"\0")
        os.utime(folder, (0, 0))
        asyncio.run(fetch())
        assert files("home") == {}
        monkeypatch.setattr(collecting, "_SAVE_SECONDS", 0)
        asyncio.run(fetch())
    assert files("home") == {"out/ckpt": "whole"}


def test_a_job_in_the_home_folder_takes_no_sessions_keys_or_profiles_along():
    write("home/.local/state/clustersession/sessions/default/1/ranks-key", "secret")
    write("home/.config/clustersession/profiles.toml", "secret")
    write("home/train.py")
    stage("node-0")
    assert [path.name for path in Path("node-0").rglob("*") if path.is_file()] == ["train.py"]
