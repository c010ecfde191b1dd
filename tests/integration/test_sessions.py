"""Sessions outlive their clients and controllers, and leave nothing behind."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import clustersession as cs
from tests.integration.helpers import FOREVER, PATIENCE, controller_pid, printed, ranks_when, write
from tests.isolation import is_running, until

COUNT = """
import itertools, os, time
for number in itertools.count():
    print(number)
    if os.path.exists("stop"):
        break
    time.sleep(0.001)
"""


def counted_without_a_gap(job, ranks):
    return all((lines := printed(job, rank=r)) == list(map(str, range(len(lines)))) for r in ranks)


def test_a_session_outlives_its_client_and_its_history_outlives_it():
    write("count.py", COUNT)
    client = """
import os, clustersession as cs
cs.start(nodes=2, name="left", warm=False).run("count.py").wait_for(log="^20$")
os.killpg(0, 9)
"""
    ended = subprocess.run([sys.executable, "-c", client], start_new_session=True, check=False)
    assert ended.returncode == -9
    with cs.attach("left") as session:
        job = session.job()
        assert (job.state, job.attempt) == ("running", 1)
    pids = [*session.nodes().pid, *ranks_when(session, 2).pid, controller_pid(session)]
    session.stop()
    assert not any(map(is_running, pids))
    ended = cs.attach("left")
    assert (ended.state, ended.job().state, len(ended.nodes())) == ("stopped", "cancelled", 0)
    assert len(ended.logs()) > 20
    assert counted_without_a_gap(ended.job(), [0, 1])
    with pytest.raises(cs.ClusterError, match="read-only"):
        ended.scale(1)


def test_a_killed_controller_is_replaced_and_no_line_is_lost_or_doubled(light):
    job = light.run(write("count.py", COUNT))
    pids = list(ranks_when(light, 3).pid)
    for line in (100, 1500, 3000):
        job.wait_for(log=f"^{line}$", timeout=PATIENCE)
        os.kill(controller_pid(light), signal.SIGKILL)
    assert list(light.ranks().pid) == pids
    Path("stop").touch()
    job.wait(PATIENCE)
    assert job.attempt == 1
    assert counted_without_a_gap(job, range(3))


def test_a_dropped_link_is_opened_again(light):
    job = light.run(write("count.py", COUNT))
    job.wait_for(log="^100$", timeout=PATIENCE)
    for relay in psutil.Process(controller_pid(light)).children():
        relay.kill()
    Path("stop").touch()
    job.wait(PATIENCE)
    assert (job.attempt, list(light.nodes().node)) == (1, ["node-0", "node-1", "node-2"])
    assert counted_without_a_gap(job, range(3))


@pytest.mark.slow
def test_a_name_can_be_used_again_at_once_and_beside_another_session(light):
    other = light.run(FOREVER)
    for turn in range(4):
        with cs.start(name="again", nodes=2, warm=False) as session:
            job = session.run(["echo", turn])
            job.wait(PATIENCE)
            assert (job.id, list(session.logs().text)) == (1, [str(turn)] * 2)
    assert (other.state, other.attempt) == ("running", 1)


def test_starting_a_live_name_attaches_even_in_a_race():
    with ThreadPoolExecutor() as pool:
        racers = list(pool.map(lambda _: cs.start(name="one", warm=False), range(4)))
    assert len({racer.nodes().pid[0] for racer in racers}) == 1
    with cs.start(name="one", nodes=5, warm=False) as again:
        assert len(again.nodes()) == 1
    assert again.state == "ready"
    with pytest.raises(cs.BadInput, match="another ranks_per_node"):
        cs.start(name="one", ranks_per_node=2, warm=False)
    assert "one" in [session.name for session in cs.sessions()]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["stop", "kill", "cancel", "crash"])
def test_children_daemons_and_shared_memory_go_with_their_rank(ending):
    script = write(
        "litter.py",
        """
        import os, subprocess, time
        from multiprocessing import shared_memory
        memory = shared_memory.SharedMemory(create=True, size=10)
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        daemon = subprocess.check_output("setsid env -i sleep 600 >/dev/null & echo $!", shell=True)
        print("made", memory.name, child.pid, int(daemon))
        time.sleep(600)
        """,
    )
    with cs.start(warm=False, auto_replace=False) as session:
        job = session.run(script)
        _, memory, *pids = until(lambda: printed(job, grep=r"made \S+ \d+ \d+$"))[0].split()
        assert all(map(is_running, pids))
        if ending == "crash":
            os.kill(session.nodes().pid[0], signal.SIGKILL)
            until(lambda: session.nodes().empty)
        else:
            {"stop": session.stop, "cancel": job.cancel, "kill": lambda: session.kill("node-0")}[
                ending
            ]()
        assert not any(map(is_running, pids))
        assert not Path("/dev/shm", memory).exists()


def test_the_async_api_and_the_blocking_one_inside_a_loop():
    async def main():
        async with await cs.aio.start(nodes=2, warm=False) as session:
            job = await session.run(lambda: os.environ["RANK"])
            results, _ = await asyncio.gather(job.wait(PATIENCE), session.events())
            return results, job.state, len(cs.attach(session.name).nodes()), session

    *outcome, session = asyncio.run(main())
    assert outcome == [["0", "1"], "succeeded", 2]
    assert session.state == "stopped"


def test_an_idle_session_stops_itself():
    session = cs.start(warm=False, idle_timeout=0.2, wait=False)
    until(lambda: session.state == "stopped")
    assert "idle for 0.2 s" in " ".join(session.events().message)


def test_setup_and_env_reach_the_ranks_whatever_a_login_prints():
    setup = "echo noise; printf 'no newline'; export FROM_SETUP=1"
    with cs.start(setup=setup, env={"FROM_ENV": 2}, warm=False, python=sys.executable) as session:
        job = session.run(["sh", "-c", "echo $FROM_SETUP $FROM_ENV"])
        job.wait(PATIENCE)
        assert printed(job) == ["1 2"]


def test_a_session_that_cannot_start_says_why_and_is_gone():
    with pytest.raises(cs.ClusterError, match=r"could not start: .*no such module; setup failed"):
        cs.start(name="broken", setup="echo no such module; false")
    assert cs.attach("broken").state == "stopped"


def python_310():
    candidates = [
        *Path(os.environ.get("PYENV_ROOT", "~/.pyenv"))
        .expanduser()
        .glob("versions/3.10*/bin/python")
    ]
    for python in filter(None, [*candidates, shutil.which("python3.10")]):
        if subprocess.run([python, "-V"], capture_output=True, check=False).returncode == 0:
            return python
    return pytest.skip("needs a Python 3.10")


def test_a_node_needs_only_a_bare_python_310():
    subprocess.run([python_310(), "-m", "venv", "--without-pip", "bare"], check=True)
    script = write(
        "old.py", "import sys, clustersession as cs; cs.report(1, minor=sys.version_info[1])"
    )
    with cs.start(nodes=2, python="bare/bin/python") as session:
        job = session.run(script)
        job.wait(PATIENCE)
        assert list(job.history().minor) == [10, 10]
        with pytest.raises(cs.JobFailed, match=r"cannot run under 3\.10"):
            session.run(lambda: 1).wait(PATIENCE)


@pytest.mark.parametrize("installed", ["nothing.py", "cloudpickle.py"])
def test_a_function_runs_where_nothing_is_installed_or_a_cloudpickle_that_is_too_old(installed):
    venv.create("bare")
    (next(Path().glob("bare/lib/*/site-packages")) / installed).touch()
    with cs.start(python="bare/bin/python") as session:
        namespace = {"__name__": "__main__"}
        exec("def where():\n import cloudpickle\n return cloudpickle.__file__", namespace)
        assert "bundle-" in session.run(namespace["where"]).wait(PATIENCE)[0]
