"""What the controller costs with many nodes, beside its cost with few."""

import contextlib
import gc
import os
import random
import statistics
import sys
import time
from dataclasses import dataclass

import psutil

import clustersession as cs
from clustersession.client.background_loop import run_blocking
from tests.benchmarks import simulated
from tests.benchmarks.local import say, verdict
from tests.integration.helpers import controller_pid, peak_memory

LIGHT_RANK = ["perl", "-e", '$| = 1; for (;;) { print "step ", $i++, "\\n"; sleep 1 }']
WATCH_SECONDS = 16
SIZES = [int(nodes) for nodes in os.environ.get("NODES", "100 1000 10000").split()]
KILLS = int(os.environ.get("KILLS", "3"))


def timed(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def percentiles(seconds):
    ordered = sorted(1000 * each for each in seconds)
    return ordered[len(ordered) // 2], ordered[int(0.99 * len(ordered))]


@dataclass
class Costs:
    nodes: int
    share: float  # of a core, in percent
    memory: float  # MB
    kill_cpu: float
    status_ms: float  # at the 99th percentile
    command_ms: float


def measure(provider, nodes, ranks_per_node, quiet=contextlib.nullcontext):
    def status():
        return run_blocking(session._async._connection.snapshot())

    def is_whole(snapshot):
        ranks = sum(rank.state == "running" for rank in snapshot.ranks)
        whole = ranks == nodes * ranks_per_node and snapshot.state == "ready"
        return whole and snapshot.jobs[0].state == "running"

    def recover():
        """Returns the controller's CPU seconds for the statuses, which are no part of a repair."""
        looks = 1
        while not is_whole(status()):
            time.sleep(0.2 + nodes / 3000)
            looks += 1
        return looks * status_cpu

    def cpu_seconds():
        return sum(controller.cpu_times()[:2])

    def sample(call, count, share):
        """Each call's time, and the controller's CPU seconds for one, beyond its usual load."""
        times, began, before = [], time.perf_counter(), cpu_seconds()
        for _ in range(count):
            time.sleep(random.random() / 20)
            times.append(call())
        usual = share / 100 * (time.perf_counter() - began)
        return times, (cpu_seconds() - before - usual) / count

    def kill():
        node = random.choice(names)
        names.remove(node)
        seconds = timed(lambda: session.kill(node, replace=True, wait=False))
        looking.append(recover())
        return seconds

    gc.freeze()  # or the slowest call is a collection of what this process has imported
    began, options = time.perf_counter(), {"ranks_per_node": ranks_per_node, "warm": False}
    status_cpu, looking, calls = 0.0, [], min(100, 60_000 // nodes)
    with cs.start(provider, nodes=nodes, wait=False, **options) as session:
        with quiet():  # or the cost of the output would hide that of a decision
            session.run(LIGHT_RANK)
            recover()
            start, controller = time.perf_counter() - began, psutil.Process(controller_pid(session))
            time.sleep(2 + nodes / 2000)
            idle, names = controller.cpu_percent(2 + nodes / 1500), [n.node for n in status().nodes]
            _, status_cpu = sample(lambda: timed(status), calls // 2, idle)
            _, command_cpu = sample(lambda: timed(session.stop_chaos), calls // 2, idle)
            kills, kill_cpu = sample(kill, KILLS, idle)
            kill_cpu -= statistics.mean(looking)
        time.sleep(2 + nodes / 2000)
        share = controller.cpu_percent(WATCH_SECONDS)
        statuses, _ = sample(lambda: timed(status), calls, share)
        commands, _ = sample(lambda: timed(session.stop_chaos), calls, share)
        memory = peak_memory(controller.pid) / 1e6
        lost = int((session.events().kind == "node_lost").sum())
        print(
            f"{nodes} nodes, {nodes * ranks_per_node} ranks: start {start:.1f} s, {share:.1f}% of "
            f"a core, peak {memory:.0f} MB, {lost} nodes lost; CPU: {1000 * command_cpu:.1f} ms a "
            f"decision, {kill_cpu:.2f} s a kill; median and 99th percentile: "
            "status {:.0f}, {:.0f} ms; command {:.0f}, {:.0f} ms; kill {:.0f}, {:.0f} ms".format(
                *percentiles(statuses), *percentiles(commands), *percentiles(kills)
            ),
            flush=True,
        )
    slowest = percentiles([*commands, *kills])[1]
    return Costs(nodes, share, memory, kill_cpu, percentiles(statuses)[1], slowest)


def many_agents():
    measure(cs.Local(gpus=0), 13, 4)
    costs = measure(cs.Local(gpus=0), 128, 4)
    verdict("under 300 MB and a quarter of a core", costs.memory < 300 and costs.share < 25)
    verdict("status and commands within 100 ms", max(costs.status_ms, costs.command_ms) <= 100)


def many_links():
    simulated.register(os.getcwd())
    sys.path.append(os.getcwd())
    os.environ["PYTHONPATH"] = os.getcwd()
    with simulated.running(os.getcwd()) as provider:
        all_costs = [measure(provider, nodes, 1, provider.quiet) for nodes in SIZES]
    least, most = all_costs[0], all_costs[-1]
    verdict("under 1 GB", most.memory < 1000)
    verdict("a kill under 1 CPU second", most.kill_cpu < 1)
    verdict("commands within 100 ms", most.command_ms <= 100)
    growth, times = most.kill_cpu / least.kill_cpu, most.nodes / least.nodes
    verdict(
        f"{times:.0f} times the nodes: a kill costs {growth:.0f} times as much", growth <= times
    )


def job_times(session, count):
    """In milliseconds, from `run` until `wait` has returned, for a program that does nothing."""
    times = []
    for _ in range(count):
        began = time.perf_counter()
        session.run(["true"]).wait()
        times.append(1000 * (time.perf_counter() - began))
    return times


def many_jobs(ended=500, pairs=40):
    """A long session and a new one take turns. Each pair has a new one, with its second job."""
    first, late = [], []
    with cs.start(cs.Local(gpus=0), warm=False) as long_lived:
        job_times(long_lived, ended)
        for _ in range(pairs):
            with cs.start(cs.Local(gpus=0), warm=False) as fresh:
                first += job_times(fresh, 2)[1:]  # the very first also pays for imports
                late += job_times(long_lived, 2)[1:]
    ratio = say(f"A job after {ended} others", late, "ms") / say("An early job", first, "ms")
    verdict(f"{ratio:.2f} times the cost of an early job (1.25)", ratio <= 1.25)


BENCHMARKS = (many_agents, many_links, many_jobs)
