"""How soon a failure is explained, and stacks are taken."""

import contextlib
import statistics
import sys
import time
from pathlib import Path

import clustersession as cs
from tests.benchmarks.local import ROUNDS, say, verdict
from tests.integration.helpers import printed, write
from tests.isolation import until

FAILING = """
    import os, time, pathlib, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        pathlib.Path("failed").write_text(str(time.time()))
        {}
    dist.all_reduce(torch.ones(1))
"""
FAULTS = {"an exception": "1 / 0", "a SIGKILL": "os.kill(os.getpid(), 9)", "an exit": "os._exit(0)"}
MODELS = {"a linear layer": 1, "a 9-layer MLP": 9}


def diagnosis(session):
    session.scale(3)
    for name, fault in FAULTS.items():
        script, times = write("failing.py", FAILING.format(fault)), []
        for _ in range(ROUNDS):
            with contextlib.suppress(cs.JobFailed):
                session.run(script, max_restarts=0).wait()
            times.append(time.time() - float(Path("failed").read_text()))
            assert session.job().why().rank == 1
        verdict("at most 1 s", say(f"From {name} to JobFailed", times) <= 1)


def _timed_steps(layers):
    """Takes turns with and without all that a rank does to watch its training."""
    import torch
    from torch.optim import optimizer as optimizers

    width = 512 if layers > 1 else 4
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.ones(64, width)
    hooks, watched = optimizers._global_optimizer_post_hooks, torch.Tensor.backward
    ways = {"watched": (watched, dict(hooks)), "plain": (watched.__wrapped__, {})}
    times = {name: [] for name in ways}
    for _ in range(400):
        for name, (backward, own) in ways.items():
            hooks.clear()
            hooks.update(own)
            began = time.perf_counter()
            optimizer.zero_grad()
            backward(model(batch).square().mean())
            optimizer.step()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(each) for name, each in times.items()}


HANDLING = """
    import timeit
    def look_up(key, table={1: 1}):
        try:
            return table[key]
        except KeyError:
            return 0
    print(*(min(timeit.repeat(lambda: look_up(k), number=10**5)) * 1e4 for k in (1, 2)))
"""


def watching(session):
    for name, layers in MODELS.items():
        [took] = session.run(_timed_steps, args=[layers], nodes=1).wait()
        more = 1e6 * (took["watched"] - took["plain"])
        print(f"A step of {name}: {1e3 * took['plain']:.2f} ms, and {more:.0f} µs more if watched")
    script = write("handling.py", HANDLING)
    for name, target in (("a rank", script), ("plain Python", [sys.executable, script])):
        (job := session.run(target, nodes=1)).wait()
        passes, catches = map(float, printed(job)[0].split())
        print(f"A `try` in {name}: {passes:.0f} ns, and {catches:.0f} ns if it catches")


def stacks(_):
    with cs.start(cs.Local(gpus=0), nodes=8, ranks_per_node=8, warm=False) as session:
        for name, work in (("sleep", "time.sleep(600)"), ("spin in Python", "while True: pass")):
            job, times = session.run(write("rank.py", f"import time\nprint()\n{work}")), []
            until(lambda job=job: len(job.logs()) == 64, 600)
            for _ in range(ROUNDS):
                began = time.time()
                groups = job.stacks().groups
                times.append(time.time() - began)
                assert sum(len(group.ranks) for group in groups if group.frames) == 64
            verdict("at most 2 s", say(f"Stacks of 64 ranks that {name}", times) <= 2)
            job.cancel()


BENCHMARKS = (diagnosis, watching, stacks)
