"""Kill, restart and scale at any moment, under ordinary scripts."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import clustersession as cs
from tests.integration.helpers import (
    FOREVER,
    PATIENCE,
    PROGRAMS,
    hit_node,
    messages,
    node_of,
    ranks_when,
    write,
)
from tests.isolation import is_running, until


def trains_at(job, world_size):
    attempt = job.attempt

    def reported():
        history = job.history()
        return ((history.attempt >= attempt) & (history.world_size == world_size)).sum() > 10

    until(reported)


@pytest.mark.slow
def test_ddp_goes_on_through_every_kind_of_change(trio):
    job = trio.run(PROGRAMS / "ddp_script.py", resume_args=["--resume"], max_restarts=0)
    trains_at(job, 3)
    trio.kill(node_of(trio, 0))
    trains_at(job, 2)
    trio.scale(3)
    trains_at(job, 3)
    hit_node(trio, node_of(trio, 0))
    ranks_when(trio, 3, attempt=4)
    trains_at(job, 3)
    trio.restart(node_of(trio, 1))
    trains_at(job, 3)
    Path("stop").touch()
    job.wait(PATIENCE)
    sizes = job.history().groupby("attempt").world_size.first()
    assert list(sizes) == [3, 2, 3, 3, 3]
    assert messages(trio, "steps_backwards", job) == []
    assert len(messages(trio, "recovered", job)) == 4
    assert job.why().kind == "node_lost"


def test_the_user_is_told_when_steps_go_backwards(trio, caplog):
    job = trio.run(PROGRAMS / "ddp_script.py")
    job.wait_for(step=20, timeout=PATIENCE)
    os.kill(trio.ranks().pid[1], signal.SIGKILL)
    [message] = until(lambda: messages(trio, "steps_backwards", job))
    assert "Does the script load its own checkpoint?" in message
    Path("stop").touch()
    job.wait(PATIENCE)
    assert message in caplog.text


def test_a_bug_fails_the_job_with_the_culprits_traceback(trio):
    script = write(
        "bug.py",
        """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        peers = [None] * 3
        dist.all_gather_object(peers, os.getpid())
        try:
            if dist.get_rank() == 1:
                {}["caption"]
            dist.all_reduce(torch.ones(1))
        finally:
            rank = dist.get_rank()
            dist.destroy_process_group()
            while rank == 1 and any(os.path.exists(f"/proc/{pid}") for pid in peers[::2]):
                time.sleep(0.01)  # the victims fail, and exit, first
        """,
    )
    job = trio.run(script)
    with pytest.raises(cs.JobFailed) as failure:
        job.wait(PATIENCE)
    diagnosis = failure.value.diagnosis
    assert (diagnosis.kind, diagnosis.rank, job.attempt, job.state) == ("exception", 1, 1, "failed")
    assert '{}["caption"]' in str(failure.value)
    assert "gloo" not in str(failure.value)
    assert "clustersession" not in diagnosis.evidence


def test_a_rank_that_keeps_crashing_is_given_up_on(light):
    job = light.run(["sh", "-c", "[ $RANK = 2 ] && kill -SEGV $$; sleep 600"])
    with pytest.raises(cs.JobFailed, match="Rank 2 on node-2 died of SIGSEGV"):
        job.wait(PATIENCE)
    assert job.attempt == 4


def test_a_rank_that_exits_cleanly_on_our_signal_has_not_succeeded(light):
    job = light.run(["sh", "-c", "trap 'echo saved; exit 0' TERM; echo up; sleep 600 & wait"])
    until(lambda: len(job.logs(grep="up")) == 3)
    light.scale(2)
    ranks_when(light, 2, attempt=2)
    assert (job.state, len(job.logs(grep="saved"))) == ("running", 3)


def test_a_rank_that_ignores_the_signal_is_killed_after_its_grace(light):
    job = light.run(["sh", "-c", "trap '' TERM; echo up; sleep 600"], grace=0.2, nodes=1)
    job.wait_for(log="up", timeout=PATIENCE)
    pid = light.ranks().pid[0]
    job.cancel(timeout=PATIENCE)
    assert not is_running(pid)
    with pytest.raises(cs.JobCancelled):
        job.wait()


def test_ending_one_node_leaves_the_others(light):
    before = light.nodes().set_index("node").pid
    light.kill("node-0", replace=True)
    light.restart("node-1")
    light.scale(3)
    after = light.nodes().set_index("node").pid
    assert list(after.index) == ["node-1", "node-2", "node-3"]
    assert after["node-2"] == before["node-2"]
    assert not is_running(before["node-0"])
    assert not is_running(before["node-1"])


def test_nodes_can_be_killed_and_restarted_while_they_start():
    with cs.start(nodes=4, warm=False, wait=False) as session:
        job = session.run(["true"])
        session.kill("node-0", wait=False)
        session.restart("node-1", wait=False)
        session.kill("node-2", replace=True)
        session.kill("node-0")
        job.wait(PATIENCE)
        assert list(session.nodes().node) == ["node-1", "node-3", "node-4"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_node_whose_agent_alone_is_hit_takes_its_ranks_along_and_is_replaced(light, number):
    light.run(FOREVER)
    old = ranks_when(light, 3).pid[0]
    os.kill(light.nodes().pid[0], number)
    assert list(ranks_when(light, 3, attempt=2).node) == ["node-1", "node-2", "node-3"]
    until(lambda: not is_running(old))


@pytest.mark.slow
def test_a_node_that_is_frozen_whole_is_evicted_on_its_peers_word(light):
    agent = psutil.Process(int(light.nodes().pid[0]))
    keeper = agent.parent()
    keeper.suspend()
    agent.suspend()
    [message] = until(lambda: messages(light, "node_lost"))
    assert "nor any other node can reach it" in message
    until(lambda: not is_running(agent.pid) and not is_running(keeper.pid))


def test_scaling_to_zero_makes_the_job_wait(light):
    job = light.run(FOREVER)
    ranks_when(light, 3)
    light.scale(0)
    assert (job.state, len(light.nodes())) == ("waiting", 0)
    with pytest.raises(cs.Timeout, match="scaled to 0"):
        job.wait(0.1)
    light.scale(1)
    ranks_when(light, 1, attempt=2)


def test_a_wait_that_is_overtaken_raises():
    gate = Path("gate").absolute()
    gate.touch()
    setup = f"while [ ! -e {gate} ]; do sleep 0.05; done"
    with cs.start(setup=setup, warm=False) as session, ThreadPoolExecutor() as pool:
        gate.unlink()
        scaling = pool.submit(session.scale, 3)
        until(lambda: len(session.nodes()) == 3)
        session.scale(2, wait=False)
        gate.touch()
        with pytest.raises(cs.Overtaken):
            scaling.result(PATIENCE)
