"""Real models, data and options of DDP end as in one plain process, whichever ranks are lost."""

import collections
import json
import os
import random

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import IterableDataset, WeightedRandomSampler

from clustersession import elastic
from tests.integration.helpers import PATIENCE, messages
from tests.programs import disturbing
from tests.programs import plain_training as plain
from tests.programs.disturbing import Kills

FOREVER = 10**6
TWO_KILLS = [("backward", 3, 0), ("forward", 6, 1)]


def assert_trained_as(results, reference):
    assert len(results) == 3
    expected = reference(results[0][0])
    for _, weights in results:
        assert weights == pytest.approx(expected, abs=1e-9, rel=0)


def train_real_model(kind, kills, options):
    dataset, model, optimizer = plain.build(kind)
    loop = elastic.Loop(model, optimizer, checkpoint=kind, checkpoint_every=1, resume="never")
    kills = Kills(loop, kills)
    options.update(microbatch_size=plain.MICROBATCH, collate_fn=dataset.collate)
    for step in loop.batches(dataset, plain.BATCH, FOREVER, **options):
        with step:
            for inputs, targets in step.microbatches():
                step.weight(plain.weight_of(targets))
                loss = plain.loss_of(loop.model, inputs, targets)
                kills.at("forward")
                loss.backward()
                kills.at("backward")
            step.update(clip=1.0)
        kills.after(step)
    return loop.steps_done, plain.flat(model)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "1"))))
@pytest.mark.parametrize(("kind", "options"), [("resnet", {}), ("transformer", {"num_workers": 1})])
def test_real_models_end_with_the_weights_and_buffers_of_one_process(trio, kind, options, seed):
    kills = disturbing.schedule(f"{kind} {seed}")
    job = trio.run(train_real_model, args=[kind, kills, options], max_restarts=10)
    assert_trained_as(job.wait(PATIENCE), lambda steps: plain.train(kind, steps))
    assert messages(trio, "resumed", job)


def test_ranks_without_a_microbatch_are_told_and_count_for_nothing(trio):
    def train():
        torch.manual_seed(0)
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        model = nn.Sequential(spectral, nn.BatchNorm1d(3), nn.Dropout()).double()
        loop = elastic.Loop(model, torch.optim.SGD(model.parameters(), 0.1))
        draw = lambda rows: torch.randn(rows, 3).double()  # noqa: E731
        for step in loop.steps(5, 8, microbatch_size=4, get_batch=draw):
            with step:
                for inputs in step.microbatches():
                    (loop.model(inputs) * inputs).mean().backward()
                step.update()
        return 5, plain.flat(model)

    alone = trio.run(train, nodes=1).wait(PATIENCE)[0][1]
    job = trio.run(train)
    assert_trained_as(job.wait(PATIENCE), lambda _: alone)
    [warning] = messages(trio, "warning", job)
    assert "2 microbatches for 3 ranks" in warning


def test_two_rounds_a_penalty_and_unfreezing_give_the_same_at_any_size(trio):
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()).double()
        model[0].requires_grad_(False)
        loop = elastic.Loop(model, torch.optim.SGD(model.parameters(), 0.1))
        for step in loop.batches(torch.randn(42, 3).double(), 14, microbatch_size=2):
            model[0].requires_grad_(step.index > 0)
            with step:
                for factor in (1, 2):
                    for inputs in step.microbatches():
                        (loop.model(factor * inputs) * inputs).mean().backward()
                model[1].weight.abs().sum().backward()
                step.update()
        return 3, plain.flat(model)

    alone = trio.run(train, nodes=1).wait(PATIENCE)[0][1]
    assert_trained_as(trio.run(train).wait(PATIENCE), lambda _: alone)


def test_draws_differ_between_ranks_and_steps_and_come_again_in_a_redone_step(trio):
    def train():
        torch.manual_seed(0)
        model = nn.Linear(1, 1)
        loop = elastic.Loop(model, torch.optim.SGD(model.parameters()))
        kills = Kills(loop, [("backward", 3, 2)], least_steps=6)
        for step in loop.steps(FOREVER):
            with step:
                print(json.dumps([step.index, step.rank, torch.rand(()).item(), random.random()]))
                kills.at("backward")
                step.update(lambda: model.weight.data.add_(torch.randn(())))
            kills.after(step)
        return model.weight.item(), torch.rand(()).item()

    job = trio.run(train)
    assert len(set(job.wait(PATIENCE))) == 1
    draws = collections.defaultdict(list)
    for index, rank, *values in map(json.loads, job.logs(grep=r"^\[\d").text):
        draws[index, rank].append(tuple(values))
    assert len(draws[3, 0]) > 1
    assert all(len(set(again)) == 1 for again in draws.values())
    assert len({again[0] for again in draws.values()}) == len(draws)


class Counting(IterableDataset):
    """Longer than a test, and it says where it begins to read."""

    position = 0

    def __iter__(self):
        print("reading from", self.position)
        while True:
            self.position += 1
            yield self.position - 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def shuffled_numbers():
    yield from random.sample(range(23), 23)


def source_of(kind):
    if kind == "sampler":
        generator = torch.Generator().manual_seed(1)  # each epoch depends on the earlier ones
        sampler = WeightedRandomSampler(range(1, 10), 12, generator=generator)
        return {"dataset": range(9), "sampler": sampler, "batch_size": 5}
    if kind == "buckets":
        return {"dataset": range(9), "batch_sampler": [[0, 1, 2, 3], [4], [5, 6], [8, 7]]}
    return {"dataset": Counting() if kind == "stateful" else shuffled_numbers, "batch_size": 5}


def train_on_stream(kind, kills, size=3, least_steps=0):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    loop = elastic.Loop(
        model, optimizer, state={"seen": []}, checkpoint=kind + str(size), checkpoint_every=1
    )
    kills = Kills(loop, kills, size, least_steps)
    for step in loop.batches(**source_of(kind), epochs=FOREVER, collate_fn=list):
        with step:
            kills.at("forward")
            shares = [None] * step.world_size
            torch.distributed.all_gather_object(shares, step.batch if step.indices else [])
            kills.at("backward")
            step.update(lambda: loop.state["seen"].append([x for own in shares for x in own]))  # noqa: B023
        kills.after(step)
    return loop.state["seen"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stateful", "function", "sampler", "buckets"])
def test_streams_and_samplers_give_the_same_batches_through_kills_and_a_resume(trio, kind):
    job = trio.run(train_on_stream, args=[kind, disturbing.schedule(kind, 2)], max_restarts=10)
    seen, *others = job.wait(PATIENCE)
    assert others == [seen, seen]
    assert trio.run(train_on_stream, args=[kind, [], 1, len(seen)], nodes=1).wait(PATIENCE) == [
        seen
    ]
    samples = [sample for batch in seen for sample in batch]
    if kind == "stateful":
        assert samples == list(range(len(samples)))
        assert list(job.logs(grep="reading from 0").text) == ["reading from 0"] * 3
    if kind == "function":
        assert sorted(samples[:23]) == list(range(23))
        assert samples[23:28] != samples[:5]


class Branches(nn.Module):
    def __init__(self, option):
        super().__init__()
        self.option = option
        self.first, self.reused, self.last = (nn.Linear(6, 6) for _ in range(3))
        self.norm = nn.SyncBatchNorm(6) if option == "sync_batch_norm" else nn.Identity()
        if option in ("static_graph", "find_unused_parameters"):
            self.spare = nn.Linear(6, 6)

    def forward(self, inputs):
        hidden = self.norm(self.first(inputs)).tanh()
        for _ in range(2):  # only a static graph allows this twice
            is_static = self.option == "static_graph"
            hidden = checkpoint(self.reused, hidden, use_reentrant=is_static).tanh()
        if self.option == "find_unused_parameters" and inputs[0, 0] > 1:
            hidden = self.spare(hidden)
        return self.last(hidden)


def build_with(option):
    torch.manual_seed(0)
    data, model = torch.randn(35, 6).double(), Branches(option)
    if option == "lora":
        import peft

        model = peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["first"]), model)
    trainable = [it for it in model.double().parameters() if it.requires_grad]
    return data, model, torch.optim.SGD(trainable, 0.1, momentum=0.5, weight_decay=0.01)


def train_with(option):
    data, model, optimizer = build_with(option)
    ddp = {option: True} if option in ("static_graph", "find_unused_parameters") else {}
    compiled = torch.compile(model, backend="aot_eager") if option == "compile" else model
    loop = elastic.Loop(compiled, optimizer, ddp=ddp)
    if option == "hook":
        loop.model.register_comm_hook(None, default_hooks.allreduce_hook)
    if option == "power_sgd":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        loop.model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    kills = Kills(loop, TWO_KILLS[: 1 if option in ("lora", "compile") else 2], least_steps=10)
    is_synced = option == "sync_batch_norm"
    for step in loop.batches(data, 7, FOREVER, microbatch_size=None if is_synced else 2):
        with step:
            for inputs in step.microbatches():
                kills.at("forward")
                (loop.model(inputs) - inputs).square().mean().backward()
                kills.at("backward")
            step.update()
        kills.after(step)
    return loop.steps_done, plain.flat(model)


def train_plainly_with(option, steps):
    data, model, optimizer = build_with(option)
    if option == "sync_batch_norm":
        model.norm.__class__ = nn.BatchNorm1d
    for step in range(steps):
        batch = data[plain.indices_of(step, 35, 7)]
        for inputs in batch.split(7 if option == "sync_batch_norm" else 2):
            ((model(inputs) - inputs).square().mean() * len(inputs) / 7).backward()
        optimizer.step()
        optimizer.zero_grad()
    return plain.flat(model)


OPTIONS = ["static_graph", "find_unused_parameters", "hook", "sync_batch_norm", "compile"]


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
def test_ddps_options_hold_with_accumulation_and_across_a_regroup(trio, option):
    results = trio.run(train_with, args=[option]).wait(PATIENCE)
    assert_trained_as(results, lambda steps: train_plainly_with(option, steps))


def test_a_hook_with_state_of_its_own_takes_a_newcomer(trio):
    first, *others = trio.run(train_with, args=["power_sgd"]).wait(PATIENCE)
    assert others == [first, first]


def test_sync_batch_norm_takes_ranks_with_unequal_numbers_of_pieces(trio):
    def train():
        data, model, optimizer = build_with("sync_batch_norm")
        loop = elastic.Loop(model, optimizer)
        for step in loop.batches(data, 7, shuffle=False):
            with step:
                for inputs in step.microbatches(1):
                    (loop.model(inputs) - inputs).square().mean().backward()
                step.update()
        return 5, plain.flat(model)

    def reference(_):
        data, model, optimizer = build_with("sync_batch_norm")
        model.norm.__class__ = nn.BatchNorm1d
        model.norm._check_input_dim = lambda _: None
        for batch in data.split(7):
            for rows in ([0, 3, 5], [1, 4, 6], [2, 2]):  # one sample alone has no variance
                inputs = batch[rows]
                ((model(inputs) - inputs).square().mean() * len(set(rows)) / 7).backward()
            optimizer.step()
            optimizer.zero_grad()
        return plain.flat(model)

    assert_trained_as(trio.run(train).wait(PATIENCE), reference)


def test_a_newcomer_is_not_sent_the_frozen_weights_that_it_has(trio):
    def train():
        from clustersession.elastic import transfer

        move, sent = transfer._move, []
        transfer._move = lambda g, tensors, *rest: (sent.extend(tensors), move(g, tensors, *rest))
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 301), nn.Linear(301, 1))
        model[:2].requires_grad_(False)
        loop = elastic.Loop(model, torch.optim.SGD(model[2].parameters(), 0.01))
        kills = Kills(loop, TWO_KILLS[:1])
        for step in loop.steps(FOREVER):
            with step:
                loop.model(torch.ones(300)).backward()
                kills.at("backward")
                step.update(lambda: model[1].weight.data.add_(1e-3))  # as an EMA is
            kills.after(step)
        return {tuple(it.shape) for it in sent}, model[1].weight.sum().item()

    results = trio.run(train).wait(PATIENCE)
    shapes = set.union(*(shapes for shapes, _ in results))
    assert (301, 300) in shapes
    assert (300, 300) not in shapes
    assert len({total for _, total in results}) == 1
