"""Elastic loops in cells."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import clustersession as cs
from tests.integration.helpers import (
    PATIENCE,
    controller_pid,
    frozen,
    hit_node,
    messages,
    node_of,
    ranks_when,
    train_on,
)
from tests.integration.kernel import Kernel
from tests.isolation import until

SETUP = """
import os, time, torch
import torch.distributed as dist
from clustersession import elastic

def build():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1).double()
    return model, torch.optim.Adam(model.parameters(), lr=0.01)

def loss_of(model, step, rows):
    x = torch.randn(12, 3, generator=torch.Generator().manual_seed(step)).double()[rows]
    return (model(x) - x.sum(1, keepdim=True)).pow(2).mean()

def weights(model):
    return torch.cat([p.flatten() for p in model.parameters()]).tolist()

model, optimizer = build()
"""
STEPS = """
for step in loop.steps({}, batch_size=12):
    with step:
        time.sleep(0.04)
        loss_of(loop.model, step.index, step.indices).backward()
        step.update()
        if rank == 0 and step.index == 2: print('third step')
        if os.path.exists('stop'): loop.stop()
"""
TRAIN = "loop = elastic.Loop(model, optimizer)" + STEPS.format(10**6)


@pytest.fixture
def s(trio):
    trio.execute(SETUP, setup=True)
    yield trio
    for job in trio.jobs():
        job.cancel(timeout=PATIENCE)
    trio.reset_cells()


@pytest.fixture
def nb(s, tmp_path_factory, tmp_path):
    kernel = Kernel(tmp_path_factory.mktemp("k"))
    kernel.run(f"%cd {tmp_path}")
    yield kernel
    kernel.close()


def plain(steps):
    names = {}
    exec(SETUP, names)
    for step in range(steps):
        names["loss_of"](names["model"], step, slice(None)).backward()
        names["optimizer"].step()
        names["optimizer"].zero_grad()
    return pytest.approx(names["weights"](names["model"]), abs=1e-9, rel=0)


def assert_trained(session, ranks):
    found = session.execute("loop.steps_done, weights(model)")
    assert [weights for _, weights in found] == [plain(found[0][0])] * ranks


def next_job(session, start):
    """What `start` returns, and the job that it leads to, once that trains."""
    jobs = len(session.jobs())
    started = start()
    until(lambda: len(session.jobs()) > jobs)
    session.job().wait_for(step=5, timeout=PATIENCE)
    return started, session.job()


def train(session, code):
    return next_job(session, lambda: ThreadPoolExecutor(1).submit(session.execute, code))


def test_a_cell_trains_through_kills_and_rescales(s, capsys):
    running, job = train(s, TRAIN + "total = torch.tensor(1); dist.all_reduce(total); rank, total")
    hit_node(s, node_of(s, 0))
    ranks_when(s, 3, attempt=3)
    train_on(job)
    os.kill(int(s.ranks().pid[1]), signal.SIGKILL)
    os.kill(controller_pid(s), signal.SIGKILL)
    ranks_when(s, 3, attempt=job.attempt + 1)
    s.scale(2)
    train_on(job)
    Path("stop").touch()
    assert running.result(PATIENCE) == [(0, 2), (1, 2)]
    assert "went on with step" in capsys.readouterr().err
    assert job.state == "succeeded"
    assert_trained(s, 2)


def test_a_lost_cell_worker_is_named_by_the_rank_that_it_has_in_the_job(s):
    _, job = train(s, TRAIN)
    os.kill(int(s.ranks().pid[0]), signal.SIGKILL)
    leader = ranks_when(s, 3, attempt=3).iloc[0]
    os.kill(int(leader.pid), signal.SIGKILL)
    until(lambda: len(messages(s, "cell_worker_lost", job)) == 2)
    assert messages(s, "cell_worker_lost", job)[1].startswith(f"Rank 0 on {leader.node} died")


def test_a_node_that_thaws_does_not_run_the_cell_twice_on_the_same_variables(s):
    s.push(runs=0)
    running, job = train(s, f"runs += 1\n{TRAIN}runs")
    with frozen(s, node_of(s, 1)):
        until(lambda: messages(s, "recovered", job))
    ranks_when(s, 3, attempt=3)
    train_on(job)
    Path("stop").touch()
    assert running.result(PATIENCE) == [1, 1, 1]
    assert_trained(s, 3)


def test_one_loop_goes_on_from_cell_to_cell_with_a_newcomer(s):
    s.execute("loop = elastic.Loop(model, optimizer, checkpoint='saved')", setup=True)
    s.execute(STEPS.format(7))
    s.restart(node_of(s, 0))
    s.execute(STEPS.format(6))
    assert s.execute("loop.steps_done") == [13] * 3
    assert_trained(s, 3)


def test_an_error_in_the_loop_fails_the_cell_and_the_loop_can_run_again(s):
    s.execute("loop = elastic.Loop(model, optimizer)")
    buggy = STEPS.format(9).replace("time.sleep(0.04)", "assert (rank, step.index) != (1, 4)")
    with pytest.raises(cs.CellFailed, match="AssertionError") as failure:
        s.execute(
            buggy.replace("in loop.steps(9, batch_size=12)", "in (held := loop.steps(9, 12))")
        )
    assert failure.value.rank == 1
    s.execute(STEPS.format(3))
    assert s.execute("loop.steps_done") == [7] * 3
    assert_trained(s, 3)


def test_names_that_a_newcomer_would_lack_are_named_and_training_goes_on(s, capsys):
    s.execute("pause = 0.01\ndef rest(): time.sleep(pause)\nunused = 1")
    s.execute("import torch\nbare, loss_of = loss_of, lambda *a: bare(*a)")
    running, job = train(s, "rest()\n" + TRAIN)
    s.restart(node_of(s, 2))
    until(lambda: "goes on without that node" in "".join(messages(s, "join_failed", job)))
    train_on(job)
    Path("stop").touch()
    assert running.result(PATIENCE) == [None] * 2
    printed = capsys.readouterr().err
    assert "a new rank would lack bare, loss_of, pause, rest, or" in printed
    assert "NameError: name 'rest'" in printed


@pytest.mark.slow
def test_a_newcomer_whose_replay_failed_does_not_join(s, capsys):
    s.execute("extra = 1")
    s.execute("doubled = 2 * extra", setup=True)
    assert "would lack extra" in capsys.readouterr().err
    running, _ = train(s, TRAIN)
    s.restart(node_of(s, 2))
    until(lambda: "goes on without that node" in "".join(messages(s, "join_failed", s.job())))
    Path("stop").touch()
    assert running.result(PATIENCE) == [None] * 2


def test_a_loop_needs_all_ranks(s):
    for options in ({"ranks": 0}, {"setup": True}):
        with pytest.raises(cs.CellFailed, match="runs on all ranks"):
            s.execute(TRAIN, **options)


def test_background_and_live(s, nb):
    _, job = next_job(s, lambda: nb.run(f"%%cluster --background\n{TRAIN}"))
    assert f"Job {job.id} ({job.name})" in nb.run("%%cluster\n1", "error").text
    live = nb.run("%%cluster --live\nseen = loop.steps_done > 4\nprint('inside')\nworld_size")
    assert live.text == "[0-2] inside\n[0-2] 3\n"
    assert "ZeroDivisionError" in nb.run("%%cluster --live\n1 / rank", "error").text
    nb.run("%%cluster --live\nrate = 1\ndef peek(): return rate")
    changed = nb.run("%%cluster --live\nrate = 2\npeek()").text
    assert "[0-2] 2\n" in changed
    assert "joins later will not have the new rate" in changed
    assert "cannot prompt" in nb.run("%%cluster --live\ninput()", "error").text
    stuck = nb.begin("%%cluster --live\nopen('asleep', 'w').close(); time.sleep(600)")
    until(Path("asleep").exists)
    nb.manager.interrupt_kernel()
    nb.finish(stuck)
    train_on(job)
    nb.run(f"%cluster kill {node_of(s, 1)}")
    train_on(job)
    nb.run("%cluster cancel")
    assert s.execute("seen") == [True] * 2
    assert_trained(s, 2)


def test_a_background_cell_without_a_loop_is_never_run_twice(s, nb):
    nb.run("%%cluster --background\nprint('quick')\nrank")
    s.job().wait(PATIENCE)
    assert list(s.job().logs().text) == ["quick"] * 3
    nb.run(
        "%%cluster --background\nruns = globals().get('runs', 0) + 1; print('in'); time.sleep(600)"
    )
    until(lambda: len(s.job().logs()) == 3)
    s.kill(node := node_of(s, 2))
    with pytest.raises(cs.JobFailed, match=f"{node} was killed"):
        s.job().wait(PATIENCE)
    assert s.execute("runs") == [1] * 2


def test_an_interrupt_stops_training_at_a_step_boundary(s, nb):
    cell, job = next_job(s, lambda: nb.begin(f"%%cluster\n{TRAIN}"))
    nb.manager.interrupt_kernel()
    assert nb.finish(cell).text.endswith("KeyboardInterrupt\n")
    assert job.state == "cancelled"
    assert_trained(s, 3)


def test_the_kernel_is_disposable(s, nb):
    _, job = next_job(s, lambda: nb.begin(f"%%cluster\n{TRAIN}"))
    nb.restart()
    train_on(job)
    assert "[0] third step" in nb.run("%cluster attach").text
    Path("stop").touch()
    assert "[0] third step" in nb.run("%cluster attach --follow").text
    assert job.state == "succeeded"
    assert_trained(s, 3)
