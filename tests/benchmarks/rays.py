"""Ray in the test bed, beside `ray start` on each node in turn."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import clustersession as cs
from tests.benchmarks.local import say, verdict
from tests.cluster.bed import HOSTS, bed
from tests.integration.helpers import ray_of, write
from tests.isolation import until

ROUNDS = 3
NODES = HOSTS[:3]
# One task, which prefers any node to the head, and notes where and when each of its runs begins.
WORK = """
    import socket, sys, time, ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as Prefer
    ray.init(address="auto")
    here = ray.get_runtime_context().get_node_id()
    other = next(node["NodeID"] for node in ray.nodes() if node["NodeID"] != here)

    @ray.remote(max_retries=-1, scheduling_strategy=Prefer(other, soft=True))
    def work(log):
        with open(log, "a") as file:
            print(socket.gethostname(), time.time(), file=file)
        time.sleep(600)

    ray.get(work.remote(sys.argv[1]))
"""
# The `ray` command, without its search for a route to a public address.
RAY = """
import sys
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: sys.argv[-1].partition("=")[2]
main()
"""


def ray_start_and_kill():
    write("work.py", WORK)
    ours, plain = [], []
    for _ in range(ROUNDS):
        ours.append(_ours())
        plain.append(_plain())
    for place, (what, target) in enumerate((("three nodes are ready", 1.5), ("work reruns", 3))):
        theirs = say(f"ray start: {what}", [times[place] for times in plain])
        ratio = theirs / say(f"Ours: {what}", [times[place] for times in ours])
        verdict(f"{ratio:.1f} times sooner (at least {target})", ratio >= target)


def ray_twenty_starts():
    write("count.py", "import ray; ray.init(); assert len(ray.nodes()) == 3")
    times = []
    for _ in range(20):
        began = time.time()
        with cs.start(cs.Slurm(cpus=4), nodes=3, warm=False, name="again") as s:
            s.run("count.py", runtime="ray").wait(120)
        times.append(time.time() - began)
    say("Each of twenty Slurm sessions in a row, with a Ray job", times)


def _ours():
    began = time.time()
    with cs.start(cs.SSH(NODES), nodes=3, warm=False, auto_replace=False) as s:
        s.run("work.py", args=[log := _new_log()], runtime="ray")
        until(lambda: (ray := ray_of(s)) and ray.state == "ready")
        return time.time() - began, _time_to_rerun(log)


def _plain():
    """As by hand, but with its reports to the outside turned off."""
    home = tempfile.mkdtemp(dir=".")
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "nowhere"}
    settings |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "disabled"}
    env = {**os.environ, **settings, "HOME": os.path.abspath(home), "RAY_TMPDIR": "/run/local"}
    quiet = {"env": env, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    began = time.time()
    with contextlib.ExitStack() as hosts:
        for number, host in enumerate(NODES, 11):
            hosts.callback(bed, "boot", host)
            hosts.callback(bed, "crash", host)
            role = "--head" if host == NODES[0] else "--address=10.77.0.11:6379"
            start = [sys.executable, "-c", RAY, "start", role]
            address = f"--node-ip-address=10.77.0.{number}"
            subprocess.run(["testbed", "on", host, *start, address], check=True, **quiet)
        ready, log = time.time() - began, _new_log()
        subprocess.Popen(["testbed", "on", NODES[0], sys.executable, "work.py", log], **quiet)
        return ready, _time_to_rerun(log)


def _new_log():
    return Path(tempfile.mkstemp(dir=".")[1])


def _time_to_rerun(log):
    host = until(lambda: log.read_text().split())[0]
    time.sleep(20)  # so that the start is over, the dashboard's included
    struck = time.time()
    bed("crash", host)
    began = float(until(lambda: log.read_text().split()[3:], 300)[0])
    bed("boot", host)
    return began - struck


BENCHMARKS = (ray_start_and_kill, ray_twenty_starts)
