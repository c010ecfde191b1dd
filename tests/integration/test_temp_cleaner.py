"""A cleaner ages our files away, or empties the temp folder in the middle of a run."""

import fcntl
import itertools
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import clustersession as cs
from clustersession.host.temp_files import TempFiles
from tests.integration.helpers import (
    FOREVER,
    PATIENCE,
    controller_pid,
    messages,
    printed,
    ranks_when,
    write,
)
from tests.isolation import until

WEEK_AGO = time.time() - 7 * 86400


@pytest.fixture
def base(home):
    return home.parent / f"clustersession-{os.getuid()}"


@pytest.fixture
def session():
    with cs.start(cs.Local(gpus=0), warm=False) as started:
        yield started


def empty(base):
    """In one step, since our processes would make files again in the middle of an `rmtree`."""
    with tempfile.TemporaryDirectory(dir=base.parent) as bin:
        base.rename(Path(bin, "old"))


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_run_goes_on_and_can_restart_after_the_folder_is_emptied(session, base):
    def train():
        key = Path(os.environ["CLUSTERSESSION_WORKER"]).with_name("key")
        while not os.path.exists("stop"):
            cs.report(int(os.environ["CLUSTERSESSION_ATTEMPT"]), loss=1)
            time.sleep(0.05)
        return len(key.read_text())

    job = session.run(train)
    job.wait_for(step=1, timeout=PATIENCE)
    controller, [rank] = controller_pid(session), session.ranks().pid
    empty(base)
    again = cs.attach(session.name)
    assert (controller_pid(again), list(again.ranks().pid)) == (controller, [rank])
    os.kill(rank, signal.SIGKILL)
    job.wait_for(step=2, timeout=PATIENCE)

    empty(base)  # now with no controller, so that the next one needs a new link
    os.kill(controller, signal.SIGKILL)
    assert session.shell("node-0", ["true"]) == 0
    Path("stop").touch()
    assert (job.wait(PATIENCE), job.attempt, messages(session, "node_lost")) == ([64], 2, [])


def test_the_socket_through_which_loader_workers_pass_tensors_outlives_its_name(session, base):
    def load():
        import multiprocessing

        def work():
            while True:
                batches.put(multiprocessing.Pipe()[0])  # passed as a tensor's descriptor is

        context = multiprocessing.get_context("fork")
        batches = context.Queue(1)
        context.Process(target=work, daemon=True).start()
        for step in itertools.count():
            batches.get().close()
            cs.report(step, loss=0)
            time.sleep(0.01)

    job = session.run(load)
    job.wait_for(step=1, timeout=PATIENCE)
    empty(base)
    job.wait_for(step=job.step + 20, timeout=PATIENCE)
    assert job.attempt == 1


def test_stop_ends_ranks_that_have_neither_an_agent_nor_a_pid_file(session, base):
    session.run(FOREVER)
    [rank] = ranks_when(session, 1).pid
    agent = psutil.Process(int(session.nodes().pid[0]))
    doomed = [psutil.Process(controller_pid(session)), agent.parent(), agent]
    for process in doomed:
        process.suspend()
    empty(base)
    for process in doomed:
        process.kill()
    assert is_running(rank)
    session.stop(timeout=PATIENCE)
    assert not is_running(rank)


def test_a_missing_code_file_or_module_breaks_no_later_job(session, base):
    script = write("hello.py", "print('hello')")
    session.run(script).wait(PATIENCE)
    for path in (*base.glob("*/code-1"), *base.glob("bundle-*/clustersession/rank/program.py")):
        path.unlink()
    job = session.run(script)
    job.wait(PATIENCE)
    assert printed(job) == ["hello"]


def test_a_cached_bundle_that_is_old_and_lacks_a_file_is_mended(base):
    cs.start(cs.Local(gpus=0), warm=False).stop()
    [bundle] = base.glob("bundle-*")
    (bundle / "clustersession/agent/uplink.py").unlink()
    for path in bundle.rglob("*"):
        os.utime(path, (WEEK_AGO, WEEK_AGO))
    with cs.start(cs.Local(gpus=0), warm=False, timeout=PATIENCE) as session:
        assert messages(session, "node_failed") == []
        until(lambda: min(path.stat().st_mtime for path in bundle.rglob("*")) > WEEK_AGO + 1)


def test_the_folder_is_locked_against_systemd_tmpfiles(session, base):
    def is_locked():
        folder = os.open(base, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(folder)
        return False

    assert is_locked()


def test_a_users_files_are_read_and_keep_their_modification_time(tmp_path):
    copy = write(tmp_path / "work" / "data", "1")
    os.utime(copy, (WEEK_AGO, WEEK_AGO))
    files = TempFiles(tmp_path)
    files.read.append("work")
    files.refresh()
    assert copy.stat().st_mtime == pytest.approx(WEEK_AGO, abs=1)
    if not os.statvfs(tmp_path).f_flag & getattr(os, "ST_NOATIME", 0):
        assert copy.stat().st_atime > WEEK_AGO + 1


def test_nothing_is_put_in_a_folder_that_is_no_longer_private(session, base):
    session.run(FOREVER)
    [rank] = ranks_when(session, 1).pid
    controller = psutil.Process(controller_pid(session))
    agent = psutil.Process(int(session.nodes().pid[0]))
    paused = [controller, agent.parent(), agent]  # a keeper would kill an agent that stays stopped
    for process in paused:
        process.suspend()
    empty(base)
    base.mkdir()
    base.chmod(0o777)
    for process in reversed(paused):
        process.resume()
    until(lambda: not is_running(controller.pid) and not is_running(rank))
    ranks_when(session, 1, attempt=2)
    session.stop(timeout=PATIENCE)
    assert list(base.iterdir()) == []
    base.rmdir()
    for spare in base.parent.glob(f"{base.name}-*"):
        shutil.rmtree(spare)
