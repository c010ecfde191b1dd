"""What jobs write on nodes that share no folder with anyone comes home, and follows the job."""

import contextlib
import os
import signal
import threading
from pathlib import Path

import pytest

import clustersession as cs
from tests.cluster.bed import FOLDER, PRIVATE, bed, host_of, output
from tests.integration.helpers import (
    PATIENCE,
    controller_pid,
    kill_controller,
    messages,
    printed,
    write,
)
from tests.isolation import until

pytestmark = pytest.mark.usefixtures("unshared")
either_way = pytest.mark.parametrize("login", [None, "n1"])

RESUMING = """
    import os, time
    attempt, rank = int(os.environ["CLUSTERSESSION_ATTEMPT"]), os.environ["RANK"]
    print("attempt", attempt, "resumes at", os.path.exists("ck") and open("ck").read(), flush=True)
    if rank == "0":
        with open("ck", "w") as file:
            file.write(f"{attempt}00")
        if attempt == 3:
            half = open("ck", "w")
            half.write("4")
            half.flush()
        print("saved", attempt, flush=True)
    time.sleep(600)
"""
LARGE = 192 << 20


@pytest.fixture(autouse=True)
def _the_login_host_shares_nothing_either(_tidy):
    state = FOLDER / "home/.local/state"
    state.mkdir(parents=True, exist_ok=True)
    aside = state.rename(state.with_name("aside"))
    state.symlink_to(PRIVATE)
    yield
    output("ssh", "n1", f"rm -rf {PRIVATE}/clustersession")
    state.unlink()
    aside.rename(state)


def start(login=None, **options):
    defaults = {"nodes": 2, "warm": False, "env": {"CLUSTERSESSION_TMP": PRIVATE}}
    return cs.start(cs.SSH("n[2-4]", login=login), **{**defaults, **options})


def sh(session, script, **options):
    job = session.run(["sh", "-c", script], **options)
    job.wait(PATIENCE)
    return printed(job)


def home():
    return {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}


def copies_on(host):
    return output("ssh", host, f"find {PRIVATE} -path '*/work-*' -type f").split()


@either_way
def test_results_come_home_however_the_job_ends_and_the_newest_version_wins(login):
    write(".gitignore", "*.pt\n")
    write("model.txt", "last week")
    write("notes", "first")
    with start(login) as s:
        hosts = list(s.nodes().host)
        sh(
            s,
            'printf "rank $RANK" > log; [ $RANK = 1 ] || { printf fresh | tee model.txt > a.pt; }',
        )
        logs = [text for name, text in home().items() if name.startswith("log")]
        assert (sorted(logs), home()["model.txt"]) == (["rank 0", "rank 1"], "fresh")
        assert sh(s, "cat model.txt a.pt log; echo") == ["freshfresh" + home()["log"]] * 2
        with pytest.raises(cs.JobFailed):
            sh(s, "mkdir deep; printf 1 > deep/failed; exit 1", nodes=1)
        assert home()["deep/failed"] == "1"
        sh(s, "printf 1 | tee chosen > scratch", outputs=["chosen"], nodes=1)
        assert ("chosen" in home(), "scratch" in home()) == (True, False)
        script = "exec 3>> notes 4> run.log; printf +job >&3; printf 1 >&4; echo made; sleep 600"
        s.run(["sh", "-c", script], nodes=1).wait_for(log="made", timeout=PATIENCE)
        write("notes", "edited meanwhile")
    found = home()
    assert (found["run.log"], found["notes"]) == ("1", "edited meanwhile")
    assert [text for name, text in found.items() if name.startswith("notes.from-")] == ["first+job"]
    assert "scratch" not in found
    assert [copies_on(host) for host in hosts] == [[], []]


def test_what_cells_write_comes_home_before_their_node_goes():
    with start() as s:
        s.execute("import os; held = open('cell-' + os.environ['RANK'], 'w'); held.write('1')")
        s.execute("held.flush()")
        s.scale(1)
        assert home() == {"cell-1": "1"}
    assert home() == {"cell-0": "1", "cell-1": "1"}


def test_a_scripts_own_checkpoint_follows_it_and_half_a_one_does_not():
    write(".gitignore", "ck\n")
    with start() as s:
        job = s.run(write("train.py", RESUMING))

        def resumed(attempt):
            until(lambda: len(printed(job, grep=f"attempt {attempt} ")) == 2)
            job.wait_for(log=f"saved {attempt}", timeout=PATIENCE)
            return [line.split()[-1] for line in printed(job, grep=f"attempt {attempt} ")]

        assert resumed(1) == ["False"] * 2
        s.restart("node-1")
        assert resumed(2) == ["100"] * 2
        until(lambda: Path("ck").read_text() == "200")
        bed("crash", host_of(s, "node-0"))
        s.kill("node-0", replace=True)
        assert resumed(3) == ["200"] * 2
        s.kill("node-1", replace=True)
        bed("boot", "n2")
        assert resumed(4) == ["200"] * 2
        assert home()["ck.unfinished-node-1"] == "4"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("login", "fault"), [(None, "cut"), (None, "kill"), ("n1", "cut"), ("n1", "kill")]
)
def test_a_fetch_is_resumed_after_a_cut_link_or_a_dead_controller(login, fault):
    """With `login`, the process that is struck is the one that stands in for it here."""

    def begun():
        with contextlib.suppress(FileNotFoundError):
            drafts = [path.stat() for path in Path().glob(".clustersession-drafts-*/*")]
            return [draft for draft in drafts if draft.st_size > 1 << 20]

    with start(login, nodes=1) as s:
        host, fetcher = login or host_of(s, "node-0"), controller_pid(s)
        # It is made elsewhere, since redirected output is fetched as a log while it grows.
        make = f"head -c {LARGE} /dev/urandom > ../made; mv ../made model"
        job = s.run(["sh", "-c", f"{make}; cksum model"])
        watcher = threading.Thread(target=job.wait, args=[PATIENCE])
        watcher.start()
        [draft] = until(begun)
        os.kill(fetcher, signal.SIGSTOP)
        assert not Path("model").exists()
        if fault == "cut":
            bed("cut", "login", host)
            os.kill(fetcher, signal.SIGCONT)
            until(lambda: not output("ss", "-Ht", "state", "established", "dst", host))
            bed("heal")
        else:
            kill_controller(s)
        watcher.join()
        job.wait(0)
        assert printed(job) == [output("cksum", "model").strip()]
        assert (os.listdir(), os.stat("model").st_ino) == (["model"], draft.st_ino)


def test_a_full_disk_is_named_and_hangs_nothing_and_the_result_stays_on_its_node(caplog):
    folder = Path("small").absolute()
    folder.mkdir()
    output("mount", "-t", "tmpfs", "-o", "size=1M", "tmpfs", folder)
    try:
        write(folder / ".env", "TOKEN=1").chmod(0o644)
        write(folder / ".ssh/id_ed25519", "secret")
        with start(nodes=1, workdir=folder) as s:
            host = host_of(s, "node-0")
            assert sh(s, "ls -A; stat -c %a .env") == [".env", "600"]
            sh(s, "head -c 2000000 /dev/zero > model; printf 1 > small")
            assert f"{folder}/model: No space left on device" in caplog.text
            assert (folder / "small").exists()
        assert f"on {host}." in messages(s, "output_stranded")[-1]
        assert "could not be fetched from node-0" in caplog.records[-1].message
        left = [Path(path).name for path in copies_on(host) if ".clustersession-" not in path]
        assert sorted(left) == ["model", "small"]
        output("ssh", host, f"rm -r {PRIVATE}/*/work-*")
    finally:
        output("umount", "--lazy", folder)


def test_all_ranks_see_the_latest_upload_and_what_a_job_made_of_it(tmp_path):
    source = write(tmp_path / "data", "one")
    with start(nodes=1) as s:
        s.upload(source)
        write(source, "two")
        s.upload(source)
        assert (sh(s, "cat data; echo"), home()) == (["two"], {})
        write(source, "three")
        s.scale(2)
        assert sh(s, "cat data; echo") == ["three"] * 2
        sh(s, "printf four > data", nodes=1)
        s.scale(3)
        assert sh(s, "cat data; echo") == ["four"] * 3
