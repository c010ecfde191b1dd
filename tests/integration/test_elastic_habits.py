"""What training scripts commonly do around the loop must not change the result."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import clustersession as cs
from clustersession import elastic
from tests.integration.helpers import PATIENCE, messages, ranks_when
from tests.programs.training import build, flat


def loss_of(loop, batch):
    return nn.functional.mse_loss(loop.model(batch[0]), batch[1])


def assert_all_equal(results, expected):
    assert len(results) > 1
    for result in results:
        assert result == pytest.approx(expected, abs=1e-9, rel=0)


def hold_at(loop, step):
    """Once in the job, take steps slowly there until the test has done its part."""
    if loop.steps_done >= step and not Path("go").exists():
        print("holding")
        time.sleep(0.2)


@pytest.mark.slow
@pytest.mark.parametrize("pieces", [None, 2])
def test_clipping_by_hand_sees_the_true_gradient_of_a_weighted_loss(trio, pieces):
    def train(by_hand):
        dataset, model, _, _ = build()
        model.forward = lambda inputs: nn.Sequential.forward(model, inputs)
        loop = elastic.Loop(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for step in loop.batches(dataset, 7):
            with step:
                for batch in step.microbatches(pieces) if pieces else [step.batch]:
                    step.weight(100 * len(batch[0]))
                    loss_of(loop, batch).backward()
                if by_hand:
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                step.update(clip=None if by_hand else 1.0)
        return flat(model)

    expected = trio.run(train, args=[False], nodes=1).wait(PATIENCE)[0]
    assert_all_equal(trio.run(train, args=[True]).wait(PATIENCE), expected)


@pytest.mark.slow
def test_code_between_passes_counts_once_after_a_resume(trio):
    def train(folder):
        dataset, model, optimizer, _ = build()
        halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        loop = elastic.Loop(model, optimizer, state={"halving": halving}, checkpoint=folder)
        for epoch in range(6):
            for step in loop.batches(dataset, 7, seed=epoch):
                with step:
                    loss_of(loop, step.batch).backward()
                    step.update()
                hold_at(loop, 17)
            halving.step()
        return flat(model)

    job = trio.run(train, args=["first"])
    job.wait_for(log="holding", timeout=PATIENCE)
    job.pause()
    job.eval("loop._manager.strategy._save_finally()")
    for pid in trio.ranks().pid:
        os.kill(pid, signal.SIGKILL)
    Path("go").touch()
    job.resume(PATIENCE)
    results = job.wait(PATIENCE)
    assert messages(trio, "resumed", job)
    assert_all_equal(results, trio.run(train, args=["second"]).wait(PATIENCE)[0])


@pytest.mark.slow
def test_a_newcomer_gets_the_model_of_an_earlier_loop_and_the_layers_that_are_frozen(trio):
    def fit(model, optimizer, dataset, target):
        loop = elastic.Loop(model, optimizer)
        group = optimizer.param_groups[0]
        for step in loop.batches(dataset, 7, epochs=10):
            with step:
                group["lr"] = 0.01 / (1 + step.index)
                loss_of(loop, (step.batch[0], target(step.batch))).backward()
                step.update(lambda: (optimizer.step(), freeze(model, step.index)))  # noqa: B023
            if len(dataset) < 51:
                hold_at(loop, 12)

    def freeze(model, index):
        if index in (5, 65):
            model[0].requires_grad_(index == 65)

    def distil():
        dataset, teacher, optimizer, _ = build()
        fit(teacher, optimizer, dataset, lambda batch: batch[1])
        _, student, optimizer, _ = build()
        fewer = torch.utils.data.Subset(dataset, range(49))
        fit(student, optimizer, fewer, lambda batch: teacher(batch[0]).detach())
        return flat(student)

    job = trio.run(distil)
    job.wait_for(log="holding", timeout=PATIENCE)
    os.kill(trio.ranks().pid[0], signal.SIGKILL)
    ranks_when(trio, 3, attempt=3)
    Path("go").touch()
    results = job.wait(PATIENCE)
    assert messages(trio, "steps_backwards", job) + messages(trio, "warning", job) == []
    assert_all_equal(results, trio.run(distil, nodes=1).wait(PATIENCE)[0])


def test_two_loops_cannot_share_a_checkpoint_folder(trio):
    def sweep():
        for _ in range(2):
            _, model, optimizer, _ = build()
            for step in elastic.Loop(model, optimizer, checkpoint="all").steps(2, batch_size=2):
                with step:
                    assert torch.arange(2)[step.batch].shape == (1,)  # on the spare rank too
                    step.update()

    with pytest.raises(cs.JobFailed, match="give each Loop a folder of its own"):
        trio.run(sweep).wait(PATIENCE)


def test_an_eval_that_raises_before_a_collective_frees_the_others(trio):
    def train():
        dataset, model, optimizer, _ = build()
        loop = elastic.Loop(model, optimizer)
        for step in loop.batches(dataset, 7, epochs=10**6):
            with step:
                loss_of(loop, step.batch).backward()
                step.update()

    job = trio.run(train)
    with pytest.raises(cs.CellFailed, match="ZeroDivisionError") as failure:
        job.eval("import torch; torch.distributed.all_reduce(torch.tensor([1 / rank]))", PATIENCE)
    assert failure.value.rank == 0
    job.wait_for(step=job.eval("loop.steps_done", PATIENCE)[0] + 20, timeout=PATIENCE)
    job.eval("optimizer.param_groups[0]['params'][0].register_hook(lambda _: loop.stop()); 0")
    assert job.wait(PATIENCE) == [None] * 3


def test_gradients_are_whole_when_ddp_skips_the_last_bucket(trio):
    def train():
        torch.manual_seed(0)
        unused, used = (nn.Linear(size, size).double() for size in (600, 1500))
        model = nn.ModuleList([unused, used])  # the first parameters are in the last bucket
        model.forward = used.forward
        skipping = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
        loop = elastic.Loop(model, torch.optim.SGD(used.parameters(), lr=0.1), ddp=skipping)
        for step in loop.batches(torch.randn(30, 1500).double(), 6):
            with step:
                loop.model(step.batch).square().mean().backward()
                step.update()
        return used.weight.sum(1).tolist()

    expected = trio.run(train, nodes=1).wait(PATIENCE)[0]
    assert_all_equal(trio.run(train).wait(PATIENCE), expected)
