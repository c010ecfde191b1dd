"""Nodes that do not share the client's folder."""

import io
import os
import sys
import zlib
from pathlib import Path

import pytest

import clustersession as cs
from clustersession.client.background_loop import run_blocking
from tests.cluster.bed import PRIVATE, bed, host_of, output
from tests.integration.helpers import PATIENCE, messages, printed, train_on, write
from tests.isolation import until
from tests.programs.training import plain, train

pytestmark = pytest.mark.usefixtures("unshared")
either_way = pytest.mark.parametrize("login", [None, "n1"])


def start(login=None, **options):
    defaults = {"nodes": 2, "warm": False, "env": {"CLUSTERSESSION_TMP": PRIVATE}}
    return cs.start(cs.SSH("n[2-4]", login=login), **{**defaults, **options})


def lines_of(session, *argv):
    job = session.run(argv, nodes=1)
    job.wait(PATIENCE)
    return printed(job)


@pytest.fixture(autouse=True)
def _no_copy_is_left():
    yield
    assert output("ssh", "n2", f"find {PRIVATE} -name 'work-*'") == ""


def test_a_large_argument_reaches_the_nodes_through_a_login_host():
    data = os.urandom(20_000_000)
    with start("n1") as s:
        assert s.run(zlib.crc32, args=[data]).wait(PATIENCE) == [zlib.crc32(data)] * 2


@either_way
def test_the_workdir_is_synced_by_content_to_a_bare_interpreter(tmp_path, login):
    output(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    write(".gitignore", "*.log\nbig/\n")
    write("conf/.gitignore", "!keep.log\n")
    for name in ("a.log", "conf/keep.log", "big/data", "gone.txt", ".git/HEAD"):
        write(name, "1")
    write("helper.py", "def read():\n    return open('conf/keep.log').read()")
    write("main.py", "import helper, os\nprint(helper.read(), os.path.exists(__file__))")
    with start(login, python=tmp_path / "bare/bin/python") as s:
        files = ["./.gitignore", "./conf/.gitignore", "./conf/keep.log", "./helper.py", "./main.py"]
        assert sorted(lines_of(s, "find", ".", "-type", "f")) == sorted([*files, "./gone.txt"])
        before = os.stat("conf/keep.log")
        write("conf/keep.log", "2")
        os.utime("conf/keep.log", ns=(before.st_atime_ns, before.st_mtime_ns))
        os.unlink("gone.txt")
        job = s.run("main.py")
        job.wait(PATIENCE)
        assert printed(job) == ["2 True"] * 2
        assert sorted(lines_of(s, "find", ".", "-type", "f")) == files


@either_way
def test_a_workdir_over_the_limit_is_refused_with_what_fills_it(login):
    write("dataset/part", "x" * 2000)
    with start(login, sync_limit="1K") as s:
        with pytest.raises(cs.ClusterError, match=r"over the limit of 1 KiB .*\(see dataset\)"):
            s.run(["true"]).wait(PATIENCE)
        write(".gitignore", "dataset")
        s.run(["true"]).wait(PATIENCE)


@either_way
def test_uploads_reach_later_nodes_too_and_downloads_come_back(tmp_path, login):
    data = os.urandom(9 << 20)
    (tmp_path / "set").mkdir()
    (tmp_path / "set/blob").write_bytes(data)
    with start(login, nodes=1) as s:
        s.upload(tmp_path / "set", "inputs/")
        s.scale(2)
        sizes = s.run(lambda: os.path.getsize("inputs/set/blob")).wait(PATIENCE)
        assert sizes == [len(data)] * 2
        assert s.download("inputs/set/blob", node="node-1").read_bytes() == data
        assert s.download("inputs", tmp_path / "back") == tmp_path / "back"
        assert (tmp_path / "back/set/blob").read_bytes() == data
        with pytest.raises(cs.BadInput, match="There is no nothing on node-0, node-1"):
            s.download("nothing")
        with pytest.raises(cs.ClusterError, match="Cannot upload to node-0: /proc/x"):
            s.upload(tmp_path / "set", "/proc/x")


@either_way
def test_outputs_are_fetched_from_a_killed_node_and_at_the_jobs_end(login):
    write("out/old", "untouched")
    make = "echo $RANK > out/$(uname -n); echo made; exec sleep 600"
    with start(login) as s:
        hosts = list(s.nodes().host)
        job = s.run(["sh", "-c", make], outputs=["out", "absent"])
        until(lambda: printed(job) == ["made"] * 2)
        write("out/old", "edited meanwhile")
        s.kill("node-1")
        job.cancel()
        assert sorted(os.listdir("out")) == [*sorted(hosts), "old"]
        assert Path("out/old").read_text() == "edited meanwhile"
        assert messages(s, "output_missing") == [
            "Job 1 made no absent, which is among its outputs."
        ]


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["checkpoints", PRIVATE / "checkpoints"])
def test_a_checkpoint_outlives_every_node(folder):
    with start(nodes=1, warm=True) as s:
        job = s.run(train, args=[10**6, (), {"checkpoint": folder, "checkpoint_every": 20}])
        until(lambda: messages(s, "checkpoint"))
        bed("crash", host_of(s, "node-0"))
        s.kill("node-0", replace=True)
        until(lambda: messages(s, "resumed"))
        bed("boot", "n2")
        train_on(job)
        job.pause()
        [steps] = job.eval("loop.steps_done")
        s.scale(0)
        s.scale(1)
        [weights] = job.eval("list(model.state_dict().values())")
        assert messages(s, "resumed")[-1] == f"Job 1 resumed from its checkpoint of {steps} steps."
        found = [number for tensor in weights for number in tensor.flatten().tolist()]
        assert found == pytest.approx(plain(steps), abs=1e-9, rel=0)
    assert 1 <= len(list(Path(folder).iterdir())) <= 3


def test_a_workdir_that_only_the_nodes_have_is_used_as_it_is():
    output("ssh", "n2", f"mkdir -p {PRIVATE}/own; echo 'print(7)' > {PRIVATE}/own/a.py")
    with start(nodes=1, workdir=PRIVATE / "own") as s:
        job = s.run("a.py")
        job.wait(PATIENCE)
        assert printed(job) == ["7"]


@either_way
def test_jobs_side_by_side_bring_their_own_results_home_and_can_be_debugged(login, monkeypatch):
    script = """
        import sys
        open(f"{sys.argv[1]}.txt", "w").write(sys.argv[1])
        open("both.txt", "w").write(sys.argv[1])
        if sys.argv[1] == "slow":
            breakpoint()
    """
    with start(login) as s:
        slow = s.run(write("job.py", script), args=["slow"], nodes=1)
        quick = s.run("job.py", args=["quick"], nodes=1)
        quick.wait(PATIENCE)
        assert Path("quick.txt").read_text() == "quick"
        until(lambda: slow.state == "paused")
        [stop] = run_blocking(slow._async._view()).breakpoints
        assert stop.file == os.path.abspath("job.py")
        monkeypatch.setattr("sys.stdin", io.StringIO("continue\n"))
        slow.debug()
        slow.wait(PATIENCE)
    assert Path("slow.txt").read_text() == "slow"
    if not login:  # with one, the nodes share its copy
        assert sorted(path.read_text() for path in Path().glob("both.txt*")) == ["quick", "slow"]
