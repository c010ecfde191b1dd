"""The synchroniser, between real folders on this host."""

import asyncio
import os
import shutil
import zipfile
from pathlib import Path

import pytest

from clustersession.files import transfer, uploads
from clustersession.files.collecting import Selection
from clustersession.files.conflicts import HomeFolder
from clustersession.files.hosts import FileError, LocalHost, Location, local
from clustersession.files.synchroniser import Synchroniser
from clustersession.files.workdir import list_workdir
from clustersession.host import open_files
from clustersession.model.errors import BadInput, ClusterError
from clustersession.protocol.operations import ReadChunks

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "x" * 200


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("home")


def write(name, text="", mtime=None):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    if mtime:
        os.utime(path, (mtime, mtime))
    return path


def files(folder):
    found = {str(p.relative_to(folder)): p for p in Path(folder).rglob("*") if p.is_file()}
    return {
        name: p.read_text("latin-1") for name, p in found.items() if "clustersession" not in name
    }


def synchroniser():
    """A new one each time, as after a controller's death."""
    return Synchroniser(os.path.abspath("home"), Path("records").absolute())


def stage(*nodes, running=False, limit=1 << 30, is_restart=False):
    async def send(node):
        home = synchroniser()
        copy = local(os.path.abspath(node))
        return await home.stage(node, copy, home.list_home(limit, is_restart), running)

    return [asyncio.run(send(node)) for node in nodes]


def collect(*nodes, host=None, job="s-1", **choice):
    def fetch(node):
        copy = Location(host or LocalHost(), os.path.abspath(node))
        return synchroniser().collect(node, copy, Selection(job, **choice))

    return [asyncio.run(fetch(node)) for node in nodes]


class CutLink(LocalHost):
    """Counts the bytes that are asked of it, and drops after some number of reads."""

    def __init__(self, reads=10**9):
        super().__init__()
        self.reads, self.bytes = reads, 0

    def send(self, operation):
        if isinstance(operation, ReadChunks):
            self.reads -= 1
            if self.reads < 0:
                raise ClusterError("its link dropped")
            self.bytes += sum(chunk[2] for chunk in operation.chunks)
        super().send(operation)


def test_the_ignore_files_above_a_workdir_count_and_environments_never_travel():
    for name in (".git/HEAD", "work/a.py", "work/a.tmp", "work/env/pyvenv.cfg", "work/data"):
        write(name)
    Path(".gitignore").write_bytes(b"\xef\xbb\xbf*.tmp\r\ndata/\r\n")
    assert list(list_workdir("work", 100).entries) == ["a.py", "data"]


def test_modes_links_empty_folders_and_odd_names_survive_both_ways():
    for side in ("home/sent", "node-0/made"):
        if side == "node-0/made":
            assert [sent.files for sent in stage("node-0", "node-0")] == [4, 0]
        write(f"{side}/run.sh", "x").chmod(0o550)
        write(f"{side}/" + os.fsdecode(b"caf\xe9 [1]\n"))
        write(f"{side}/whole", bytes(4 << 20))  # a whole number of batches
        os.mkdir(f"{side}/empty")
        os.symlink("/scratch/data", f"{side}/data")
        os.symlink("run.sh", f"{side}/alias")
    assert [fetched.files for fetched in collect("node-0", "node-0", ended=True)] == [3, 0]
    for source, copy in (("home/sent", "node-0/sent"), ("node-0/made", "home/made")):
        assert (sorted(os.listdir(copy)), files(copy)) == (
            sorted(os.listdir(source)),
            files(source),
        )
        assert os.readlink(f"{copy}/data") == "/scratch/data"
        assert os.stat(f"{copy}/run.sh").st_mode & 0o777 == 0o550
    assert (os.path.islink("node-0/sent/alias"), os.path.islink("home/made/alias")) == (False, True)
    assert sorted(os.listdir("home")) == ["made", "sent"]


def test_a_listing_cannot_write_outside_its_folder():
    write("from/x")
    entry = asyncio.run(local("from").stat("x"))["x"]
    with pytest.raises(FileError, match="It lies outside"):
        asyncio.run(
            transfer.copy_differing(local("from"), local("to/deep"), {"../from/x": entry}, "")
        )


def test_a_link_from_a_node_leads_no_later_result_out_of_the_folder():
    os.mkdir("elsewhere")
    stage("node-0")
    os.symlink(os.path.abspath("elsewhere"), "node-0/out")
    collect("node-0")
    os.unlink("node-0/out")
    write("node-0/out/file", "1")
    collect("node-0")
    assert (files("elsewhere"), files("home")) == ({}, {"out/file": "1"})


def test_whichever_side_changed_wins_and_deletions_follow_only_what_the_job_made():
    for name in ("model", "config", "input", "dropped"):
        write(f"home/{name}", "old")
    stage("node-0", "node-1")
    write("node-0/model", "new")
    write("node-0/ckpt-1", "1")
    write("home/config", "new")
    os.unlink("home/dropped")
    stage("node-0")
    assert files("node-0")["model"] == "new"
    collect("node-0")
    write("node-0/ckpt-2", "2")
    os.unlink("node-0/ckpt-1")
    os.unlink("node-0/input")
    collect("node-0")
    stage("node-0", "node-1")
    expected = {"model": "new", "config": "new", "input": "old", "ckpt-2": "2"}
    assert files("home") == files("node-0") == files("node-1") == expected


def test_a_copy_that_was_wiped_deletes_nothing_at_home():
    stage("node-0")
    write("node-0/model", "1")
    collect("node-0")
    shutil.rmtree("node-0")
    collect("node-0")
    stage("node-0")
    assert files("home") == files("node-0") == {"model": "1"}


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_every_ranks_version_is_kept_and_the_newest_has_the_name(order):
    nodes = [f"node-{number}" for number in order]
    stage(*nodes)
    for number in range(3):
        write(f"node-{number}/out", f"rank {number}", mtime=1000 + number)
        write(f"node-{number}/same", "alike", mtime=1000 + number)
    collect(*nodes)
    served = {"out": "rank 2", "same": "alike"}
    assert files("home") == {**served, "out.from-node-0": "rank 0", "out.from-node-1": "rank 1"}
    stage("node-0", running=True)
    assert files("node-0")["out"] == "rank 0"
    stage(*nodes)
    assert [files(node) for node in nodes] == [served] * 3


def test_what_the_user_changed_meanwhile_is_never_overwritten():
    write("home/sent", "old")
    stage("node-0")
    write("node-0/fetched", "one")
    collect("node-0")
    before = os.stat("home/fetched")
    for name in ("sent", "fetched", "created"):
        write(f"home/{name}", "own")
        write(f"node-0/{name}", "job", mtime=2**32)
    os.utime("home/fetched", ns=(before.st_atime_ns, before.st_mtime_ns))
    write("home/folder/own", "own")
    write("node-0/folder", "job")
    for _ in range(2):
        collect("node-0")
        write("node-0/created", "job")
    names = ("sent", "fetched", "created")
    assert files("home") == {
        **dict.fromkeys([*names, "folder/own"], "own"),
        **{f"{name}.from-node-0": "job" for name in (*names, "folder")},
    }


def test_ignored_results_come_home_and_travel_on_beyond_the_limit():
    write("home/.gitignore", "*.pt\n")
    write("home/old.pt", "last week")
    stage("node-0")
    write("node-0/old.pt", "today")
    write("node-0/big", "x" * 100)
    collect("node-0")
    stage("node-1", limit=50)
    assert files("node-1") == files("node-0")
    assert files("home") == {**files("node-0"), "old.pt.before-job-1": "last week"}
    write("home/data", "x" * 100)
    with pytest.raises(BadInput, match=r"see data"):
        stage("node-1", limit=50)
    stage("node-2", limit=50, is_restart=True)
    assert files("node-2") == files("node-0")


def test_outputs_narrow_what_comes_home_and_not_what_other_nodes_see():
    write("home/state", "old")
    stage("node-0", "node-1")
    for name in ("state", "logs/a.json", "logs/b.txt", "__pycache__/wanted"):
        write(f"node-0/{name}", "new")
    write("node-0/huge", "x" * 100)
    choice = {"outputs": ("logs/*.json", "__pycache__"), "relay_bytes": 50, "ended": True}
    assert collect("node-0", **choice)[0].left == ["huge"]
    collect("node-0", job="s-2")
    assert files("home") == {"state": "old", "logs/a.json": "new", "__pycache__/wanted": "new"}
    stage("node-0", "node-1")
    assert {**files("node-1"), "huge": "x" * 100} == files("node-0")
    write("home/state", "edited")
    stage("node-1")
    assert files("node-1")["state"] == "edited"


def test_a_fetch_goes_on_where_it_was_cut_and_shows_no_half_folder():
    stage("node-0")
    data = os.urandom(24 << 20)
    write("node-0/step-1/a", "small")
    write("node-0/step-1/b", data)
    with pytest.raises(ClusterError, match="dropped"):
        collect("node-0", host=CutLink(reads=40))
    assert not os.path.exists("home/step-1")
    collect("node-0", host=(link := CutLink()))
    assert link.bytes < len(data) * 0.7
    assert (Path("home/step-1/b").read_bytes() == data, os.listdir("home")) == (True, ["step-1"])


def test_a_result_that_landed_as_its_controller_died_is_not_taken_for_the_users(monkeypatch):
    def die(*_):
        raise SystemExit

    stage("node-0")
    write("node-0/ckpt", "1")
    with monkeypatch.context() as patched, pytest.raises(SystemExit):  # noqa: PT012
        patched.setattr(HomeFolder, "_drop_own_older_version", die)
        collect("node-0")
    assert files("home") == {"ckpt": "1"}
    write("node-0/ckpt", "22")
    collect("node-0")
    assert files("home") == {"ckpt": "22"}


def test_a_file_that_is_open_waits_and_so_does_the_deletion_of_its_forerunner():
    stage("node-0")
    write("node-0/ckpt-1", "whole")
    collect("node-0", running=True)
    os.unlink("node-0/ckpt-1")
    with open("node-0/ckpt-2", "w") as file:
        print("half", file=file, end="", flush=True)
        collect("node-0", running=True)
        assert files("home") == {"ckpt-1": "whole"}
    collect("node-0", running=True)
    assert files("home") == {"ckpt-2": "half"}


@pytest.mark.parametrize("sign", ["its writer died with it open", "its archive has no end"])
def test_half_a_save_is_kept_aside_and_never_served(sign):
    stage("node-0")
    with zipfile.ZipFile("node-0/ckpt.pt", "w") as archive:
        archive.writestr("weights", "1" * 1000)
    whole = files("node-0")
    collect("node-0")
    if sign == "its archive has no end":
        os.truncate("node-0/ckpt.pt", 500)
    else:
        open_files.record_saves("node-0", 1, [str(write("node-0/ckpt.pt", "half").resolve())])
    collect("node-0")
    stage("node-0", "node-1")
    assert files("node-0") == files("node-1") == whole
    assert sorted(files("home")) == ["ckpt.pt", "ckpt.pt.unfinished-node-0"]


def test_a_folder_whose_writer_was_killed_is_kept_aside_whole():
    stage("node-0")
    for name in ("step-1/model", "step-1/optimizer", "step-2/model", "step-2/optimizer"):
        last = write(f"node-0/saves/{name}", "1")
    open_files.record_saves("node-0", 1, [str(last.resolve())])
    collect("node-0")
    stage("node-0", "node-1")
    assert os.listdir("node-0/saves") == os.listdir("node-1/saves") == ["step-1"]
    assert files("home/saves/step-2.unfinished-node-0") == {"model": "1", "optimizer": "1"}


def test_an_open_log_comes_as_far_as_it_has_got_and_holds_back_nothing():
    stage("node-0")
    folder = write("node-0/run/ckpt", "1").parent
    with open(folder / "progress.txt", "a") as log:
        os.utime(folder, (0, 0))
        print("step", file=log, flush=True)
        collect("node-0", running=True)
    assert files("home") == {"run/ckpt": "1", "run/progress.txt": "step\n"}


def test_a_file_that_never_stands_still_is_copied_as_far_as_it_has_got():
    class Growing(LocalHost):
        def send(self, operation):
            if isinstance(operation, ReadChunks):
                write("from/output", Path("from/output").read_text() + "step\n")
            super().send(operation)

    write("from/output", "step\n")
    asyncio.run(transfer.copy_tree(Location(Growing(), "from"), local("to"), ""))
    assert files("to") == {"output": "step\n" * 4}


def test_a_file_that_cannot_land_is_named_and_holds_up_no_other():
    stage("node-0")
    for name in ("a", "x" * 250, "z"):
        write(f"node-0/{name}", "job")
    write("home/" + "x" * 250, "own")  # no name is left for a second version
    with pytest.raises(FileError, match=f"home/{'x' * 250}: File name too long"):
        collect("node-0")
    os.unlink("home/" + "x" * 250)
    assert collect("node-0")[0].files == 1
    assert set(files("home").values()) == {"job"}


def test_credentials_travel_only_when_named_and_an_env_file_only_for_its_owner():
    secrets = [".ssh/config", ".aws/credentials", ".netrc", "deep/.kube/config", "id_rsa"]
    for name in secrets:
        write(f"home/{name}", "secret")
    write("home/deploy", KEY)
    write("home/account.json", '{"private_key": "' + KEY + '"}')
    os.symlink(".netrc", "home/innocent")
    harmless = {"id_rsa.pub": "public", "keys.py": KEY, ".env": "TOKEN=1"}
    for name, text in harmless.items():
        write(f"home/{name}", text).chmod(0o644)
    [sent] = stage("node-0")
    assert (files("node-0"), len(sent.credentials)) == (harmless, 8)
    assert os.stat("node-0/.env").st_mode & 0o777 == 0o600

    async def upload(path):
        await uploads.send(await uploads.read_source(os.path.abspath(path)), local("up") / path, "")

    asyncio.run(upload("home"))
    assert files("up/home") == harmless
    for named in ("home/.aws", "home/deploy"):
        asyncio.run(upload(named))
    assert files("up/home") == {**harmless, ".aws/credentials": "secret", "deploy": KEY}
    asyncio.run(synchroniser().remove_env_files("node-0", local("node-0")))
    assert not os.path.exists("node-0/.env")


@pytest.mark.parametrize("node", ["node-0", "node-1"])
def test_a_job_does_not_replace_the_result_of_one_that_runs_beside_it(node):
    stage("node-0")
    write("node-0/model.txt", "first")
    collect("node-0")
    stage(node)
    write(f"{node}/model.txt", "second")
    collect(node, job="s-2", beside=frozenset({"s-1"}))
    assert files("home") == {"model.txt": "second", "model.txt.from-node-0": "first"}
