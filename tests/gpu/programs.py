"""What the GPU checks run on their ranks."""

import os
import signal
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from clustersession import elastic
from clustersession.elastic.supervision import supervisor

GPU = torch.device("cuda", 0)


def _weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).tolist()


def mixed_precision(compiled):
    """Rank 1 is killed in step 5. An overflow in step 2 must halve the scale exactly once."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 1)).to(GPU)
    inputs = torch.randn(48, 16).to(GPU)
    targets = inputs.sum(1, keepdim=True) / 4
    scaler = torch.amp.GradScaler(GPU.type, init_scale=1024)
    loop = elastic.Loop(model, torch.optim.SGD(model.parameters(), lr=0.05), scaler=scaler)
    forward = torch.compile(loop.model) if compiled else loop.model
    rejoined = 0
    for step in loop.steps(10**6, batch_size=48):
        with step:
            with torch.autocast(GPU.type, torch.float16):
                loss = nn.functional.mse_loss(forward(inputs[step.indices]), targets[step.indices])
            scaler.scale(loss * (1e9 if step.index == 2 else 1)).backward()
            if (step.index, step.rank) == (5, 1) and not Path("killed").exists():
                Path("killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            rejoined += step.index > 5 and step.world_size == 3
            if rejoined > 20:
                loop.stop()
            step.update(clip=10)
        if step.world_size < 3:
            time.sleep(0.05)
    with torch.no_grad():
        error = nn.functional.mse_loss(model(inputs), targets) / targets.square().mean()
    return _weights(model), scaler.get_scale(), error.item()


def until_told(resume=False):
    """Its state gains a GPU tensor in the first step."""
    torch.manual_seed(0)
    model = nn.Linear(3000, 3000).to(GPU)  # more than one chunk of a transfer
    optimizer = torch.optim.Adam(model.parameters())
    loop = elastic.Loop(model, optimizer, checkpoint="saved", resume="always" if resume else "job")
    devices = set()
    for step in loop.steps(10**6):
        devices.update(str(tensor.device) for tensor in loop.state.values())
        with step:
            loop.model(torch.ones(3000, device=GPU)).square().mean().backward()
            if resume or Path("stop").exists():
                loop.stop()
            step.update()
            loop.state["late"] = torch.ones(1, device=GPU)
        time.sleep(0.05)
    return devices


def teacher_and_student():
    """A rank that joins during the second loop must get the first loop's model."""
    torch.manual_seed(0)
    teacher, student = nn.Linear(2000, 2000).to(GPU), nn.Linear(2, 2).to(GPU)
    first = elastic.Loop(teacher, torch.optim.SGD(teacher.parameters(), lr=0.1))
    for step in first.steps(2):
        with step:
            first.model(torch.ones(2000, device=GPU)).sum().backward()
            step.update()
    second = elastic.Loop(student, torch.optim.SGD(student.parameters(), lr=0.1))
    for step in second.steps(10**6):
        with step:
            if (step.index, step.rank) == (2, 2) and not Path("killed").exists():
                Path("killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if step.index > 2 and step.world_size == 3:
                second.stop()
            second.model(torch.ones(2, device=GPU)).sum().backward()
            step.update()
        time.sleep(0.05)
    return teacher.weight.double().sum().item()


def hang(kind):
    """A plain script, in which rank 1 never arrives or calls another collective."""
    dist.init_process_group("nccl")
    tensor = torch.ones(1 << 20, device=GPU)
    dist.all_reduce(tensor)
    dist.broadcast(tensor, 0)
    tensor.sum().item()
    if dist.get_rank() != 1:
        dist.all_reduce(tensor)
    elif kind == "different":
        dist.broadcast(tensor[:10], 0)
    else:
        time.sleep(600)
    tensor.sum().item()
    time.sleep(600)


def occupy():
    held = torch.ones((int(os.environ["RANK"]) + 1) << 28, dtype=torch.uint8, device=GPU)
    square = torch.ones(4096, 4096, device=GPU)
    (square @ square).sum().item()
    Path(f"ready-{os.environ['RANK']}").touch()
    while held is not None:
        (square @ square).sum().item()


def time_steps():
    """Median seconds of a step in plain DDP and in the loop, and of the vote by itself."""
    torch.manual_seed(0)
    models = [nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))).to(GPU) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-6) for model in models]
    loop = elastic.Loop(models[0], optimizers[0])
    inputs, plain = torch.randn(1024, 512, device=GPU), None
    times = {"loop": [], "ddp": [], "vote": []}
    for step in loop.steps(40):
        if step.index == 0:
            inputs = _inputs_for_100_ms(models[1], step.world_size)
            plain = nn.parallel.DistributedDataParallel(models[1], gradient_as_bucket_view=True)
        began = _now()
        with step:
            loop.model(inputs).square().mean().backward()
            step.update()
        times["loop"].append(_now() - began)
        began = _now()
        plain(inputs).square().mean().backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
        times["ddp"].append(_now() - began)
        supervisor().group.confirm()
        began = _now()
        supervisor().group.confirm()
        times["vote"].append(_now() - began)
    return {name: statistics.median(each[5:]) for name, each in times.items()}


def _inputs_for_100_ms(model, world_size):
    """The ranks share the GPU, so each gets a part of that time."""
    inputs, seconds = torch.randn(1 << 16, 512, device=GPU), torch.zeros(1)
    for turn in range(world_size):
        for _ in range(3 if turn == dist.get_rank() else 0):
            began = _now()
            model(inputs).square().mean().backward()
            seconds[0] = _now() - began
        supervisor().group.barrier()
    model.zero_grad()
    dist.all_reduce(seconds)
    return torch.randn(int(len(inputs) * 0.1 / seconds.item()), 512, device=GPU)


def _now():
    torch.cuda.synchronize()
    return time.perf_counter()


def stop_on_one_rank():
    """For torchrun. Rank 1 stops between two steps, when the others have begun the next."""
    os.environ["NCCL_HOSTID"] = f"host-{os.getpid()}"
    model = nn.Linear(2, 2).to(GPU)
    loop = elastic.Loop(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for step in loop.steps(100):
        with step:
            loop.model(torch.ones(2, device=GPU)).sum().backward()
            step.update()
        if (step.index, step.rank) == (3, 1):
            loop.stop()
    Path(f"steps-{loop.rank}").write_text(str(loop.steps_done))


if __name__ == "__main__":
    stop_on_one_rank()
