"""Whatever happens to its ranks, an elastic loop ends with the weights of a plain one."""

import contextlib
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import clustersession as cs
from clustersession import examples
from tests.integration.helpers import (
    PATIENCE,
    finish_with_the_plain_weights,
    frozen,
    hit_node,
    messages,
    node_of,
    printed,
    ranks_when,
    train_on,
    write,
)
from tests.isolation import until
from tests.programs import lost_while_connecting
from tests.programs.training import train

KILL, FREEZE = "SIGKILL", "SIGSTOP"


@pytest.mark.parametrize(
    "faults",
    [
        [("forward", 5, 0, KILL)],
        [("backward", 7, 2, KILL)],
        [("forward", 5, 0, FREEZE)],
        [("forward", 5, 0, KILL), ("forward", 5, 2, KILL)],
        [("forward", 5, 2, KILL), ("forming", 5, 0, KILL)],
        [("forward", 5, 2, KILL), ("forming", 5, 1, FREEZE)],
        [("forward", 5, 2, KILL), ("sending", 5, 0, KILL)],
        [("forward", 5, 2, KILL), ("receiving", 0, 2, KILL)],
        [("evaluating", 10, 0, KILL)],
        [("forming", 0, 0, KILL)],
    ],
    ids=str,
)
def test_a_rank_can_be_lost_anywhere(trio, faults):
    job = trio.run(train, args=[None, faults])
    until(lambda: len(list(Path().glob("struck-*"))) == len(faults))
    ranks_when(trio, 3, attempt=2)
    train_on(job, 12)
    assert len(finish_with_the_plain_weights(job)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("place", ["forward", "backward"])
def test_a_rank_can_be_lost_in_the_last_step(trio, place):
    job = trio.run(train, args=[16, [(place, 15, 0, KILL)]])
    assert finish_with_the_plain_weights(job)[0]["steps"] == 16
    assert Path("struck-0").exists()
    assert Path("ended").exists()


def test_survivors_keep_their_process_and_the_next_one_leads(trio):
    job = trio.run(train)
    train_on(job)
    before = ranks_when(trio, 3)
    trio.kill(before.node[0])
    ranks_when(trio, 2, attempt=2)
    train_on(job)
    results = finish_with_the_plain_weights(job)
    assert [result["pid"] for result in results] == list(before.pid[1:])
    assert list(job.logs(grep="leading").node) == list(before.node[:2])
    assert not job.history().duplicated(["attempt", "step", "rank"]).any()


def test_planned_changes_redo_nothing_even_if_every_node_restarts(trio):
    job = trio.run(train)
    train_on(job)
    trio.scale(2)
    for node in trio.nodes().node:
        trio.restart(node, wait=False)
    trio.scale(2)
    ranks_when(trio, 2)
    train_on(job)
    history = job.history()
    finish_with_the_plain_weights(job)
    samples = history[history.step < history.step.max() - 10].groupby("step").samples.sum()
    assert list(samples) == [2 if step % 8 == 7 else 7 for step in range(len(samples))]
    assert set(trio.nodes().restarts) >= {1}
    assert job.why() is None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "1"))))
def test_seeded_random_faults(trio, seed):
    choose = random.Random(seed)
    options = {"checkpoint": "saved", "checkpoint_every": 20}
    job = trio.run(train, args=[None, (), options, 0.01])  # so that many faults land in a step
    train_on(job, 25)

    for _ in range(10):
        rank = choose.choice(until(lambda: trio.ranks().to_dict("records")))
        fault = choose.choice(["kill", "crash", "die", "freeze", "restart", "scale"])
        print(fault, rank["node"])
        if fault == "kill":
            trio.kill(rank["node"], replace=True, wait=False)
        elif fault == "crash":
            hit_node(trio, rank["node"])
        elif fault == "scale":
            trio.scale(choose.randint(2, 4), wait=False)
        elif fault == "restart":
            with contextlib.suppress(cs.BadInput):  # it may be on its way out
                trio.restart(rank["node"], wait=False)
        else:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank["pid"], signal.SIGKILL if fault == "die" else signal.SIGSTOP)
        if choose.random() < 0.6:
            train_on(job, choose.randint(1, 30))
    train_on(job)
    finish_with_the_plain_weights(job)


def test_regrouping_leaks_no_thread_or_descriptor(trio):
    job = trio.run(train)
    train_on(job)
    survivor, counts = psutil.Process(int(ranks_when(trio, 3).pid[1])), []
    for _ in range(6):
        attempt = job.attempt
        os.kill(trio.ranks().pid[2], signal.SIGKILL)
        ranks_when(trio, 3, attempt=attempt + 2)
        train_on(job)
        counts.append((survivor.num_fds(), survivor.num_threads()))
    assert counts[-1] <= max(counts[:2])


def test_an_ordinary_exception_fails_the_job_with_its_traceback(trio):
    job = trio.run(train, args=[None, [("forward", 3, 1, "raise")]])
    with pytest.raises(
        cs.JobFailed, match=r"Rank 1 on node-\d+ raised KeyError: 'a bug'"
    ) as failure:
        job.wait(PATIENCE)
    assert 'faults.at("forward")' in failure.value.diagnosis.evidence
    assert job.attempt == 1


def test_training_goes_on_without_a_frozen_node_and_takes_it_back_when_it_thaws(trio):
    job = trio.run(train, args=[None, []])
    train_on(job)
    with frozen(trio, node := node_of(trio, 0)):
        until(lambda: messages(trio, "recovered", job))
        assert f"{node} is frozen" in job.why().summary
    assert node in set(ranks_when(trio, 3, attempt=3).node)
    train_on(job, 12)
    assert len(finish_with_the_plain_weights(job)) == 3
    assert messages(trio, "node_lost", job) == []


def test_a_rank_whose_send_was_on_the_wire_gets_out_and_keeps_its_process(trio):
    script = write(
        "sending.py",
        """
        import os, signal, time, torch
        from clustersession import elastic
        from clustersession.elastic import waiting
        model = torch.nn.Linear(1, 1)
        model.register_buffer("more_than_sockets_hold", torch.zeros(10**7))
        loop = elastic.Loop(model, torch.optim.SGD(model.parameters()))

        def freeze(*_):  # its receive has been posted
            open("frozen", "w").close()
            os.kill(os.getpid(), signal.SIGSTOP)

        for step in loop.steps(4):
            with step:
                if step.index == 2 and step.rank == 1 and not os.path.exists("frozen"):
                    waiting.for_any = freeze
                while step.index == 2 and step.rank == 0 and not os.path.exists("frozen"):
                    time.sleep(0.001)
                loop.model(torch.ones(1)).backward()
                step.update()
        """,
    )
    job = trio.run(script, nodes=2)
    job.wait(PATIENCE)
    assert (job.attempt > 1, messages(trio, "rank_stuck", job)) == (True, [])


def test_a_stuck_rank_is_replaced_and_a_busy_one_is_waited_for(trio):
    script = write(
        "blocking.py",
        """
        import os, time, torch, torch.distributed as dist
        from clustersession import elastic
        from clustersession.elastic import supervision
        supervision.STUCK_SECONDS = 1
        model = torch.nn.Linear(1, 1)
        loop = elastic.Loop(model, torch.optim.SGD(model.parameters()))
        for step in loop.steps(10**6):
            with step:
                if step.index == 3 and not os.path.exists("go"):
                    unknown_to_the_loop = dist.new_group([0, 1])
                    print("blocked")
                    if step.rank == 1:
                        dist.barrier(unknown_to_the_loop)
                    while not os.path.exists("go"):
                        time.sleep(0.01)
                loop.model(torch.ones(1)).backward()
                step.update()
        """,
    )
    job = trio.run(script)
    until(lambda: len(printed(job, grep="blocked")) == 3)
    busy, stuck, lost = trio.ranks().pid
    os.kill(lost, signal.SIGKILL)
    until(lambda: messages(trio, "rank_stuck", job))
    Path("go").touch()
    train_on(job)
    pids = list(ranks_when(trio, 3, attempt=2).pid)
    assert (pids[0], stuck in pids) == (busy, False)


def test_the_last_holder_of_the_state_outlasts_gloos_wait_for_a_dead_newcomer(trio):
    job = trio.run(lost_while_connecting.train, nodes=(1, 2), max_restarts=40, warm=True)
    until(lambda: Path("held").exists() or messages(trio, "rank_stuck", job), PATIENCE)
    assert messages(trio, "rank_stuck", job) == []
    first_pid, _ = job.wait(PATIENCE)
    assert first_pid is not None


@pytest.mark.slow
def test_the_gpt_example_gives_the_same_weights_everywhere(trio):
    script = Path(examples.__file__).with_name("gpt.py")
    options = ["--precision", "float64", "--lines", "810", "--epochs", "2", "--result"]
    job = trio.run(script, args=[*options, "session.pt"])
    train_on(job, 4)
    os.kill(trio.ranks().pid[0], signal.SIGKILL)
    job.wait(PATIENCE)
    assert job.attempt > 1
    subprocess.run([sys.executable, script, *options, "python.pt"], check=True)
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [sys.executable, *torchrun, script, *options, "torchrun.pt"], check=True, env=env
    )
    for other in ("session.pt", "torchrun.pt"):
        torch.testing.assert_close(torch.load(other), torch.load("python.pt"), atol=1e-9, rtol=0)


@pytest.mark.slow
def test_the_gpt_example_survives_a_kill_in_mixed_precision(trio):
    job = trio.run(Path(examples.__file__).with_name("gpt.py"), args=["--lines", "800"])
    train_on(job, 4)
    trio.kill(node_of(trio, 1))
    job.wait(PATIENCE)
    losses = job.history().held_out_loss.dropna()
    assert losses.iloc[-1] < losses.iloc[0] < 4


def test_a_spare_takes_over_with_the_rank_that_has_waited_there():
    with cs.start(cs.Local(gpus=0), nodes=2, spares=1) as session:
        assert list(session.nodes().state) == ["ready", "ready", "spare"]
        job = session.run(train)
        train_on(job)
        assert list(session.ranks().node) == ["node-0", "node-1"]
        hit_node(session, "node-0")
        until(lambda: list(session.ranks().node) == ["node-1", "node-2"], PATIENCE)
        train_on(job)
        finish_with_the_plain_weights(job)
        until(lambda: list(session.nodes().state) == ["ready", "ready", "spare"], PATIENCE)
