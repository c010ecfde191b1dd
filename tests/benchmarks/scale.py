"""What the controller costs with many nodes, beside a tenth as many."""

import gc
import os
import random
import sys
import time
from pathlib import Path

import psutil

import clustersession as cs
from clustersession.client.background_loop import run_blocking
from tests.benchmarks import simulated
from tests.benchmarks.local import say, verdict
from tests.integration.helpers import controller_pid

LIGHT_RANK = ["perl", "-e", '$| = 1; for (;;) { print "step ", $i++, "\\n"; sleep 1 }']
WATCH_SECONDS, STATUSES = 15, 300
KILLS = int(os.environ.get("KILLS", "20"))


def timed(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def percentiles(seconds):
    ordered = sorted(1000 * each for each in seconds)
    return ordered[len(ordered) // 2], ordered[int(0.99 * len(ordered))]


def measure(provider, nodes, ranks_per_node):
    def status():
        return run_blocking(session._async._connection.snapshot())

    def is_whole(snapshot):
        ranks = sum(rank.state == "running" for rank in snapshot.ranks)
        whole = ranks == nodes * ranks_per_node and snapshot.state == "ready"
        return whole and snapshot.jobs[0].state == "running"

    def recover():
        while not is_whole(status()):
            time.sleep(0.5)

    gc.freeze()  # or the slowest call is a collection of what this process has imported
    began, options = time.perf_counter(), {"ranks_per_node": ranks_per_node, "warm": False}
    with cs.start(provider, nodes=nodes, wait=False, **options) as session:
        session.run(LIGHT_RANK)
        recover()
        start, controller = time.perf_counter() - began, psutil.Process(controller_pid(session))
        start_cpu = sum(controller.cpu_times()[:2])
        time.sleep(3)
        cpu = controller.cpu_percent(WATCH_SECONDS)
        statuses, kills = [], []
        for _ in range(STATUSES):
            time.sleep(random.random() / 20)
            statuses.append(timed(status))
        before = sum(controller.cpu_times()[:2])
        for _ in range(KILLS):
            node = random.choice(status().nodes).node
            kills.append(timed(lambda node=node: session.kill(node, replace=True, wait=False)))
            recover()
        kill_cpu = (sum(controller.cpu_times()[:2]) - before) / KILLS
        peak = Path(f"/proc/{controller.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
        lost = int((session.events().kind == "node_lost").sum())
    memory, slowest = int(peak) / 1000, max(percentiles(statuses)[1], percentiles(kills)[1])
    print(
        f"{nodes} nodes, {nodes * ranks_per_node} ranks: start {start:.1f} s ({start_cpu:.1f} s of "
        f"CPU), {cpu:.1f}% of a core, peak {memory:.0f} MB, {kill_cpu:.2f} s of CPU a kill, "
        f"{lost} nodes lost; median and 99th percentile: "
        "status {:.0f}, {:.0f} ms; kill {:.0f}, {:.0f} ms".format(
            *percentiles(statuses), *percentiles(kills)
        ),
        flush=True,
    )
    return cpu, memory, slowest


def many_agents():
    measure(cs.Local(gpus=0), 13, 4)
    cpu, memory, slowest = measure(cs.Local(gpus=0), 128, 4)
    verdict("under 300 MB and a quarter of a core", memory < 300 and cpu < 25)
    verdict("status and kill within 100 ms", slowest <= 100)


def many_links():
    simulated.register(os.getcwd())
    sys.path.append(os.getcwd())
    os.environ["PYTHONPATH"] = os.getcwd()
    with simulated.running(os.getcwd()) as provider:
        measure(provider, 102, 1)
        _, memory, slowest = measure(provider, 1024, 1)
    verdict("under 300 MB", memory < 300)
    verdict("status and kill within 100 ms", slowest <= 100)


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
