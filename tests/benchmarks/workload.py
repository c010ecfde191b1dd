"""workload.py ddp|elastic|microbatches|torchft LOG STEPS small|large

A 64-256-256-10 MLP with Adam and a global batch of 48, or a wider one with 400 MB of state.
A 16 ms sleep stands for a GPU's work. Every rank appends the time and world size of each finished
step to LOG.
"""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

mode, log_path, steps, size = sys.argv[1:]
width = 256 if size == "small" else 5740
torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
)
optimizer = torch.optim.Adam(model.parameters())
dataset = torch.utils.data.TensorDataset(torch.randn(4800, 64), torch.randint(10, (4800,)))
log = os.open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def backward(network, batch):
    time.sleep(0.016)
    nn.functional.cross_entropy(network(batch[0]), batch[1]).backward()


def share(step, rank, world_size):
    return dataset[torch.arange(step % 100 * 48 + rank, (step % 100 + 1) * 48, world_size)]


def finished(step, world_size):
    os.write(log, f"{time.time()} {os.getpid()} {world_size}\n".encode())
    print(f"step {step}")


def with_ddp():
    dist.init_process_group("gloo")
    wrapped = nn.parallel.DistributedDataParallel(model)
    for step in range(int(steps)):
        backward(wrapped, share(step, dist.get_rank(), dist.get_world_size()))
        optimizer.step()
        optimizer.zero_grad()
        finished(step, dist.get_world_size())
    dist.destroy_process_group()


def with_elastic():
    from clustersession import elastic

    loop = elastic.Loop(model, optimizer)
    for step in loop.batches(dataset, 48, epochs=int(steps) // 100):
        with step:
            backward(loop.model, step.batch)
            step.update()
            finished(step.index, step.world_size)


def with_microbatches():
    from clustersession import elastic

    loop = elastic.Loop(model, optimizer)
    for step in loop.batches(dataset, 48, epochs=int(steps) // 100, microbatch_size=16):
        with step:
            for batch in step.microbatches():
                backward(loop.model, batch)
            step.update()
            finished(step.index, step.world_size)


def with_torchft():
    from torchft import Manager, ProcessGroupGloo

    def load(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(timedelta(seconds=5)),
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=str(os.getpid()),
        hostname="127.0.0.1",
    )
    while (step := manager.current_step()) < int(steps):
        manager.start_quorum()
        optimizer.zero_grad()
        backward(model, share(step, 0, 3))
        gradients = [parameter.grad for parameter in model.parameters()]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        manager.allreduce(flat).wait()
        for gradient, mean in zip(
            gradients, flat.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(mean.view_as(gradient))
        if manager.should_commit():
            optimizer.step()
            finished(step, manager.num_participants())


globals()[f"with_{mode}"]()
