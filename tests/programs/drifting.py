"""A training that never converges, so a step that is lost, doubled or misweighed shows for ever."""

import itertools
import os
import secrets
import time

import torch

from clustersession import elastic

BATCH = 7


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 3)).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def loss_of(model, step, rows):
    data = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step)).double()[rows]
    return (model(data[:, :5]) * data[:, 5:]).mean()


def plain(steps):
    model, optimizer = build()
    for step in range(steps):
        loss_of(model, step, slice(None)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def train(name="run", stop="stop", sharded=False):
    """Until the file `stop` appears. Each process numbers its lines, and rank 0 saves the model."""
    model, optimizer = build()
    loop = elastic.Loop(
        model,
        optimizer,
        checkpoint=f"{name}-checkpoints",
        checkpoint_every=20,
        sharding=elastic.FSDP(torch.nn.Linear) if sharded else None,
    )
    process, lines = secrets.token_hex(4), itertools.count()
    for step in loop.steps(10**9, BATCH):
        with step:
            loss_of(loop.model, step.index, step.indices or [0]).backward()
            step.update()
        print("line", process, next(lines))
        time.sleep(0.12)  # leaves the CPU to the nodes that start meanwhile
        if loop.rank == 0 and os.path.exists(stop):
            loop.stop()
    loop.save(f"{name}.pt")
    return loop.steps_done
