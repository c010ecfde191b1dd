"""Links drop, and nothing is lost."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import clustersession as cs
from tests.cluster.bed import FOLDER, bed, host_of, provider, queue
from tests.integration.helpers import (
    PATIENCE,
    controller_pid,
    finish_with_the_plain_weights,
    messages,
    printed,
    ranks_when,
    train_on,
    write,
)
from tests.isolation import until
from tests.programs.training import train

COUNTER = """
    import itertools, os, pathlib, time
    for number in itertools.count():
        print(number)
        pathlib.Path(f"count-{os.environ['RANK']}").write_text(f"{os.environ['WORLD_SIZE']}")
        if os.path.exists("stop"):
            break
        time.sleep(0.02)
    pathlib.Path(f"last-{os.environ['RANK']}").write_text(str(number))
"""


def has_dropped_its_connections(pid):
    established = bed("on", "login", "ss", "-Htnp", "state", "established")
    return f"pid={pid}," not in established


def test_with_the_controller_cut_off_the_job_goes_on_and_each_line_arrives_once():
    with cs.start(provider("ssh"), nodes=3, warm=False) as s:
        job = s.run(write("count.py", COUNTER))
        until(lambda: job.logs()["rank"].nunique() == 3)
        bed("cut", "login")
        until(lambda: has_dropped_its_connections(controller_pid(s)))
        assert list(s.nodes().state) == ["unreachable"] * 3
        Path("stop").touch()
        until(lambda: len(list(Path().glob("last-*"))) == 3)
        bed("heal")
        job.wait(PATIENCE)
        for rank in range(3):
            last = int(Path(f"last-{rank}").read_text())
            assert printed(job, rank=rank) == [str(number) for number in range(last + 1)]
        assert job.attempt == 1


def test_a_node_that_only_the_controller_cannot_reach_trains_on():
    with cs.start(provider("ssh"), nodes=2) as s:
        job = s.run(train)
        train_on(job)
        bed("cut", "login", host_of(s, "node-1"))
        until(lambda: messages(s, "node_silent"))
        train_on(job, 200)
        bed("heal")
        finish_with_the_plain_weights(job)
        assert messages(s, "node_lost") == []


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [5, 6, 7])
def test_a_host_that_returns_just_before_the_stop_is_cleared(seconds):
    with cs.start(cs.SSH("n[1-3]"), nodes=3, warm=False, auto_replace=False) as s:
        bed("cut", host := host_of(s, "node-1"))
        until(lambda: messages(s, "node_lost"))
        time.sleep(seconds)  # the cut's length, after which its SSH connection is about to fail
        bed("heal")
    until(lambda: not bed("ps", host))


def test_when_two_nodes_are_cut_from_each_other_one_goes_and_a_failed_network_is_left():
    with cs.start(cs.SSH("n[1-3]"), nodes=3, auto_replace=False) as s:
        job = s.run(train)
        train_on(job)
        bed("cut", host_of(s, "node-0"), host_of(s, "node-1"))
        assert list(ranks_when(s, 2, attempt=2).node) == ["node-0", "node-2"]
        assert "and node-0 cannot reach each other" in job.why().summary
        train_on(job)
        bed("cut", host_of(s, "node-0"), "eth0")
        until(lambda: s.nodes().address.str.startswith("10.78.").all())
        train_on(job, 50)
        assert len(finish_with_the_plain_weights(job)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ssh", "slurm"])
def test_with_the_laptop_away_a_crash_is_repaired_and_the_history_comes_home(person, kind):
    person.answer, login = "123456", "twofactor-n1"
    far = cs.SSH("n[2-4]", login=login)
    if kind == "slurm":
        far = cs.Slurm(cpus=4, login=login, options=["--exclude=n1"])
    with cs.start(far, nodes=2, warm=False) as s, ThreadPoolExecutor() as pool:
        job = s.run(write("count.py", COUNTER))
        job.wait_for(log="^10$", timeout=PATIENCE)
        victim = host_of(s, "node-1")
        bed("cut", "login", "n1") if kind == "ssh" else drop_ssh_to_n1()
        waiting = pool.submit(job.wait, 240)
        bed("crash", victim)
        until(lambda: "clustersession.rank" in bed("ps", "n4"))
        until(lambda: not list(Path("/tmp/clustersession-0").glob("*g-ssh-*")))
        Path("stop").touch()
        until(lambda: len(list(Path().glob("last-*"))) == 2)
        bed("heal")
        bed("on", "n1", "nft", "flush", "ruleset")
        waiting.result()
        bed("boot", victim)
    assert len(person.asked) == 2
    ended = cs.attach(s.name)
    assert f"node-1 ({victim}) was lost" in messages(ended, "node_lost")[0]
    logs = ended.logs(rank=0)
    assert list(logs[logs.attempt == 2].text)[-1] == Path("last-0").read_text()
    assert not list(FOLDER.glob("home/.local/state/clustersession/hosted/*"))
    assert queue() == []


def drop_ssh_to_n1():
    """Slurm's own controller is on the bed's login host, and must stay in reach."""
    chain = "add chain ip away in { type filter hook input priority 0; }"
    bed("on", "n1", "nft", f"add table ip away; {chain}; add rule ip away in tcp dport 22 drop")


def test_a_gateway_or_a_far_controller_that_dies_is_started_again():
    with cs.start(cs.SSH("n[2-3]", login="tcsh-n1"), nodes=2, warm=False) as s:
        job = s.run(write("count.py", COUNTER))
        job.wait_for(log="^10$", timeout=PATIENCE)
        os.kill(controller_pid(s), 9)
        [far] = (line for line in bed("ps", "n1").splitlines() if ".controller" in line)
        bed("on", "n1", "kill", "-9", far.split()[0])
        assert s.shell("node-1", ["touch", "stop"]) == 0
        job.wait(PATIENCE)
        assert (job.attempt, len(messages(s, "adopted"))) == (1, 1)


def test_a_login_that_is_refused_ends_the_session_without_another_try(person):
    person.answer = "wrong"
    with pytest.raises(
        cs.ClusterError, match=r"Cannot reach the login host twofactor-n1: .*denied"
    ):
        cs.start(cs.Slurm(login="twofactor-n1"), name="refused")
    assert (len(person.asked), cs.attach("refused").state) == (1, "stopped")
