"""Recovery, start-up and overhead on local nodes."""

import itertools
import math
import os
import random
import statistics
import time
from contextlib import closing
from pathlib import Path

import psutil

from tests.benchmarks.launchers import Ours, Torchft, Torchrun

ROUNDS = int(os.environ.get("ROUNDS", "5"))
PAIRS = int(os.environ.get("PAIRS", "12"))


def say(name, values, unit="s"):
    spread = f"{min(values):.3f} to {max(values):.3f}, n={len(values)}"
    print(f"{name:<58}{statistics.median(values):8.3f} {unit}  ({spread})", flush=True)
    return statistics.median(values)


def verdict(name, met):
    print(f"  {'met   ' if met else 'MISSED'}  {name}", flush=True)


def gaps(run, after):
    """The times between steps, of the first rank to finish one after that time."""
    oldest = run.steps(after)[0][1]
    times = [when for when, pid, _ in run.steps(after) if pid == oldest]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def kill(run):
    run.trains_at(3, 30 if run.args[-1] == "small" else 6)
    time.sleep(random.random())  # at any point of a step
    killed = run.kill_node()
    return run.trains_at(2, 1, after=killed) - killed


def pause_on_add(run):
    run.trains_at(3, 30)
    added = time.time()
    run.add_node()
    run.trains_at(4, 10, after=added)
    return max(gaps(run, added))


def rounds(measure, *launchers):
    """Each launcher's results, taken in turns."""
    results = [[] for _ in launchers]
    for _ in range(ROUNDS):
        for launch, found in zip(launchers, results, strict=True):
            with closing(launch()) as run:
                found.append(measure(run))
    return results


def recovery(session):
    def start_and_kill(run):
        return run.trains_at(3, 1) - run.began, kill(run)

    launchers = (lambda: Ours(session, "ddp"), lambda: Ours(session, "elastic"), Torchrun, Torchft)
    names = ("an unchanged script", "the elastic loop", "torchrun", "torchft")
    results = dict(zip(names, rounds(start_and_kill, *launchers), strict=True))
    starts = [say(f"Start to first step: {n}", [r[0] for r in rs]) for n, rs in results.items()]
    verdict(
        f"{starts[2] / starts[0]:.0f} times faster than torchrun (15)", starts[2] >= 15 * starts[0]
    )
    script, loop, torchrun, torchft = (
        say(f"SIGKILL to next step: {name}", [r[1] for r in found])
        for name, found in results.items()
    )
    verdict(
        f"script: {torchrun / script:.0f} times faster than torchrun (100)",
        torchrun >= 100 * script,
    )
    verdict(f"loop: {torchft / loop:.1f} times faster than torchft (3)", 3 * loop <= torchft)


def growth(session):
    ours, torchft = rounds(pause_on_add, lambda: Ours(session, "elastic"), Torchft)
    label = "Longest step while a node is added:"
    ratio = say(f"{label} the elastic loop", ours) / say(f"{label} torchft", torchft)
    verdict(f"{ratio:.1f} times torchft's (under 1)", ratio < 1)


def large(session):
    def measure(run):
        """A step's seconds, and in such steps a kill and the join of its replacement."""
        run.trains_at(3, 6)
        step, lost = statistics.median(gaps(run, 0)[2:]), kill(run)
        run.trains_at(3, 5, after=time.time())
        before = [when for when, _, size in run.steps() if size == 2]
        return step, lost / step, max(gaps(run, max(before) - step / 2)) / step

    [results] = rounds(measure, lambda: Ours(session, "elastic", size="large"))
    steps, kills, joins = zip(*results, strict=True)
    say("400 MB of state: a step", steps)
    verdict("at most two steps", say("SIGKILL to next step", kills, "steps") <= 2)
    verdict("under two steps", say("The longest step while a node joins", joins, "steps") < 2)


def step_time(launch):
    """The median, since this kind of machine stalls now and then, whatever runs on it."""
    with closing(launch()) as run:
        run.trains_at(3, 120)
        whole = [(when, pid) for when, pid, size in run.steps() if size == 3]
        times = [when for when, pid in whole if pid == whole[-1][1]][20:]
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def compare_step_times(name, ours, theirs, pairs):
    ratios = []
    for pair in range(pairs):
        order = (ours, theirs) if pair % 2 else (theirs, ours)
        times = {launch: step_time(launch) for launch in order}
        ratios.append(100 * (times[ours] / times[theirs] - 1))
    mean = statistics.mean(ratios)
    # Student's t at 95%, by the first term of its expansion.
    margin = (1.96 + 2.6 / (pairs - 1)) * statistics.stdev(ratios) / math.sqrt(pairs)
    print(f"Step time, {name}: {mean:+.1f}% ± {margin:.1f} ({pairs} pairs)", flush=True)
    verdict("under 1%, with all of its interval", mean + margin < 1)


def script_overhead(session):
    compare_step_times("a script against torchrun", lambda: Ours(session, "ddp"), Torchrun, PAIRS)


def loop_overhead(session):
    compare_step_times(
        "the loop, with one microbatch a rank, against plain DDP",
        lambda: Ours(session, "microbatches"),
        lambda: Ours(session, "ddp"),
        3 * PAIRS,  # these start at once
    )


def commit_check(session):
    def time_votes():
        import torch

        from clustersession import elastic
        from clustersession.elastic.supervision import supervisor
        from tests.programs import simulated_nccl

        simulated_nccl.install()
        model = torch.nn.Linear(1, 1)
        list(elastic.Loop(model, torch.optim.SGD(model.parameters())).steps(0))
        ends = []
        for _ in range(501):
            supervisor().group.confirm()
            ends.append(time.perf_counter())
        return [1000 * (later - earlier) for earlier, later in itertools.pairwise(ends)]

    env = {"PYTHONPATH": Path(__file__).parents[2]}
    times = session.run(time_votes, env=env).wait()[0]
    median = say("The vote before an update, under the simulated NCCL", times, "ms")
    verdict("under 1% of a 100 ms step", median < 1)


def agent(session):
    with closing(Ours(session, "elastic")) as run:
        run.trains_at(3, 50)
        agents = [psutil.Process(int(pid)) for pid in session.nodes().pid]
        for each in agents:
            each.cpu_percent()
        time.sleep(30)
        cpu = say(
            "An agent's CPU, with a line and a report a step",
            [a.cpu_percent() for a in agents],
            "%",
        )
        memory = say(
            "An agent's resident memory", [a.memory_info().rss / 1e6 for a in agents], "MB"
        )
        say(
            "Its keeper's own memory",
            [a.parent().memory_full_info().uss / 1e6 for a in agents],
            "MB",
        )
    verdict("at most 1% of a core and 40 MB", cpu <= 1 and memory <= 40)


BENCHMARKS = (recovery, growth, large, script_overhead, loop_overhead, commit_check, agent)
