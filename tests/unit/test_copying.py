import asyncio
import os
from pathlib import Path

import pytest

from clustersession.files.places import FileError, copy, here
from clustersession.files.workdir import list_workdir
from clustersession.protocol.operations import Entry
from tests.integration.helpers import write


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_ignore_files_above_a_workdir_count_and_environments_never_travel():
    for name in (".git/HEAD", "work/a.py", "work/a.tmp", "work/env/pyvenv.cfg", "work/data"):
        write(name, "")
    Path(".gitignore").write_bytes(b"\xef\xbb\xbf*.tmp\r\ndata/\r\n")
    assert [entry.path for entry in list_workdir("work", 100)] == [".", "a.py", "data"]


def test_modes_links_empty_folders_and_odd_names_survive():
    write("from/run.sh", "x").chmod(0o750)
    write("from/" + os.fsdecode(b"caf\xe9 [1]"), "")
    Path("from/whole").write_bytes(bytes(4 << 20))  # exactly one batch
    os.mkdir("from/empty")
    os.symlink("/scratch/data", "from/data")
    os.symlink("run.sh", "from/alias")
    entries = list_workdir("from", 1 << 30)
    assert asyncio.run(copy(here("from"), here("to"), entries)) == 4
    assert sorted(os.listdir("to")) == sorted(os.listdir("from"))
    assert (os.readlink("to/data"), Path("to/alias").read_text()) == ("/scratch/data", "x")
    assert (os.stat("to/run.sh").st_mode & 0o777, os.path.getsize("to/whole")) == (0o750, 4 << 20)
    assert asyncio.run(copy(here("from"), here("to"), entries)) == 0


def test_a_listing_cannot_write_outside_its_folder():
    write("from/x", "")
    with pytest.raises(FileError, match="It lies outside"):
        asyncio.run(copy(here("from"), here("to/deep"), [Entry("../from/x", "file")]))
