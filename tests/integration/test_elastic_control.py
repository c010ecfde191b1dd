"""Checkpoints, endings, and looking into a running loop."""

import os
import signal
from pathlib import Path

import pytest
import torch

import clustersession as cs
from tests.integration.helpers import (
    PATIENCE,
    controller_pid,
    finish_with_the_plain_weights,
    messages,
    ranks_when,
    train_on,
    write,
)
from tests.isolation import until
from tests.programs.training import train

SAVING = {"checkpoint": "saved"}


def kill_every_rank(session):
    pids = list(ranks_when(session, 3).pid)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)


def saved_steps():
    return sorted(torch.load(path)["position"]["step"] for path in Path("saved").glob("*.pt"))


@pytest.mark.slow
def test_when_all_ranks_are_lost_it_resumes_from_the_newest_whole_checkpoint(trio):
    job = trio.run(
        train, args=[None, [("saving", 20, 0, "SIGKILL")], {**SAVING, "checkpoint_every": 10}]
    )
    train_on(job, 55)
    job.pause(PATIENCE)
    until(lambda: len(list(Path("saved").iterdir())) == 3 and not list(Path("saved").glob(".*")))
    *_, older, newest = sorted(Path("saved").iterdir(), key=lambda path: path.name[-11:])
    steps = torch.load(older)["position"]["step"]
    newest.write_bytes(newest.read_bytes()[:-100])
    pids = list(trio.ranks().pid)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)
    [message] = until(lambda: messages(trio, "resumed", job))
    assert f"of {steps} steps" in message
    job.resume(PATIENCE)
    finish_with_the_plain_weights(job)
    assert len(job.logs(grep="is damaged")) == 1


def test_the_session_keeps_a_checkpoint_until_the_job_is_over(trio):
    job = trio.run(train, args=[None])
    train_on(job)
    home = trio._async._connection.folder.path
    [file] = until(lambda: list(home.glob(f"checkpoints-*/job-{job.id}/*.pt")))
    kill_every_rank(trio)
    until(lambda: messages(trio, "resumed", job))
    finish_with_the_plain_weights(job)
    until(lambda: not file.parent.exists())


def test_before_its_first_checkpoint_in_a_named_folder_it_never_starts_again_from_step_0(trio):
    job = trio.run(train, args=[None, (), {**SAVING, "checkpoint_every": 10**9}])
    train_on(job)
    kill_every_rank(trio)
    with pytest.raises(cs.JobFailed, match="there is no checkpoint"):
        job.wait(PATIENCE)
    assert set(job.history().attempt) == {1}


def test_scaling_to_zero_and_back_redoes_nothing(trio):
    job = trio.run(train, args=[None, (), SAVING])
    train_on(job)
    trio.scale(0)
    assert (job.state, saved_steps()) == ("waiting", [job.history().step.max() + 1])
    trio.scale(2)
    train_on(job)
    finish_with_the_plain_weights(job)
    assert (job.history().groupby("step").attempt.nunique() == 1).all()


def test_a_cancelled_job_saves_and_another_may_go_on_only_if_it_says_so(trio):
    first = trio.run(train, args=[None, (), SAVING])
    train_on(first)
    first.cancel()
    [steps] = saved_steps()
    assert steps == first.step + 1
    with pytest.raises(cs.JobFailed, match="another job's checkpoint"):
        trio.run(train, args=[None, (), SAVING]).wait(PATIENCE)
    second = trio.run(train, args=[None, (), {**SAVING, "resume": "always"}])
    second.wait_for(step=steps, timeout=PATIENCE)
    finish_with_the_plain_weights(second)
    assert second.history().step.min() == steps


def test_without_the_controller_survivors_checkpoint_and_wait(trio):
    job = trio.run(train, args=[None, (), SAVING])
    train_on(job)
    pids = list(ranks_when(trio, 3).pid)
    os.kill(controller_pid(trio), signal.SIGKILL)
    os.kill(pids[0], signal.SIGKILL)
    until(saved_steps)
    ranks_when(trio, 3, attempt=2)
    assert [result["pid"] for result in finish_with_the_plain_weights(job)][:2] == pids[1:]


@pytest.mark.slow
def test_an_ending_that_was_cut_short_runs_again(trio):
    faults = [("ending", 0, 0, "SIGKILL")]
    finish_with_the_plain_weights(trio.run(train, args=[16, faults]))
    Path("ended").unlink()
    Path("struck-0").unlink()
    finish_with_the_plain_weights(trio.run(train, args=[16, faults, SAVING]))
    assert Path("ended").exists()


def test_pause_look_change_and_go_on(trio):
    job = trio.run(train, nodes=(1, 3))
    job.pause(PATIENCE)
    assert job.state == "paused"
    [step] = set(job.eval("loop.steps_done"))
    assert job.eval("mine = rank * 2\nmine, len(dataset)") == [(0, 51), (2, 51), (4, 51)]
    job.eval("optimizer.param_groups[0]['weight_decay'] = 0.5 + rank")
    with pytest.raises(cs.CellFailed, match="ZeroDivisionError") as failure:
        job.eval("1 / (mine - 2)")
    assert list(failure.value.errors) == [failure.value.rank] == [1]
    with pytest.raises(cs.CellFailed, match="On ranks 0-2:"):
        job.eval("1 +")
    os.kill(trio.ranks().pid[0], signal.SIGKILL)
    until(lambda: job.attempt == 3 and job.state == "paused")
    look = "loop.steps_done, optimizer.param_groups[0]['weight_decay']"
    assert job.eval(look) == [(step, 0.5)] * 3
    job.resume(PATIENCE)
    train_on(job)
    job.eval("optimizer.param_groups[0]['lr'] = 0.0")
    weights = job.eval("model[0].bias.tolist()")
    train_on(job)
    assert job.eval("model[0].bias.tolist()") == weights == [weights[0]] * 3


def test_a_job_without_a_loop_cannot_be_paused(trio):
    script = write("plain.py", "import time, clustersession as cs; cs.report(1); time.sleep(600)")
    with pytest.raises(cs.BadInput, match="not in an elastic loop"):
        trio.run(script).pause()


def test_a_newcomer_that_cannot_join_harms_nobody(trio):
    script = write(
        "grown.py",
        """
        import os, time, torch
        from clustersession import elastic
        model = torch.nn.Linear(1, 2 if os.path.exists("changed") else 1)
        loop = elastic.Loop(model, torch.optim.SGD(model.parameters()))
        for step in loop.steps(10**6):
            with step:
                loop.model(torch.ones(1)).sum().backward()
                step.update()
        """,
    )
    job = trio.run(script)
    train_on(job)
    pids = list(ranks_when(trio, 3).pid)
    Path("changed").touch()
    os.kill(pids[2], signal.SIGKILL)
    until(lambda: len(messages(trio, "join_failed", job)) == 3)
    assert "other tensors" in messages(trio, "join_failed", job)[0]
    train_on(job)
    assert list(ranks_when(trio, 2).pid) == pids[:2]


@pytest.mark.slow
def test_a_newcomer_catches_up_with_a_script_of_several_passes(trio):
    def passes():
        from clustersession import elastic

        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1).double()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        loop = elastic.Loop(model, optimizer, state={"by_pass": scheduler})
        for _ in range(4):
            for step in loop.steps(150, batch_size=2):
                with step:
                    if (step.index, step.rank) == (160, 1) and not Path("struck").exists():
                        Path("struck").touch()
                        os.kill(os.getpid(), signal.SIGKILL)
                    inputs = torch.tensor([[1.0], [2.0]]).double()[step.indices]
                    loop.model(inputs).square().mean().backward()
                    step.update()
            scheduler.step()
        return model.weight.item()

    disturbed = trio.run(passes).wait(PATIENCE)
    [calm] = trio.run(passes, nodes=1).wait(PATIENCE)
    assert disturbed == pytest.approx([calm] * len(disturbed), abs=1e-12)
