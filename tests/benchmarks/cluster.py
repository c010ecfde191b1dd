"""Start-up and partitions in the test bed."""

import contextlib
import subprocess
import sys
import time
from datetime import datetime

import clustersession as cs
from tests.benchmarks.launchers import WORKLOAD, Run
from tests.benchmarks.local import ROUNDS, say, verdict
from tests.cluster.bed import HOSTS, bed, output
from tests.integration.helpers import messages


def ssh_start():
    bare, ours = [], []
    for _ in range(ROUNDS):
        began = time.time()
        for ssh in [subprocess.Popen(["ssh", h, sys.executable, "-c", "pass"]) for h in HOSTS]:
            ssh.wait()
        bare.append(time.time() - began)
        began = time.time()
        with cs.start(cs.SSH(HOSTS), nodes=4, warm=False):
            ours.append(time.time() - began)
    extra = say("cs.start, four SSH nodes", ours) - say("Four bare ssh python -c pass", bare)
    verdict(f"{extra:.2f} s more (at most 2)", extra <= 2)


def slurm_start():
    times = []
    for _ in range(ROUNDS):
        with cs.start(cs.Slurm(), nodes=4, warm=False):
            ready = time.time()
            # Slurm rounds the start down to a second, which counts against us.
            started = output("squeue", "--noheader", "--format=%S").strip()
            times.append(ready - datetime.fromisoformat(started).timestamp())
    verdict("at most 3 s", say("From a Slurm job's start until cs.start returns", times) <= 3)


def partitions():
    faults = {
        "a crash": lambda s: bed("crash", HOSTS[0]),
        "a node's cut": lambda s: bed("cut", HOSTS[0]),
        "a stop of its agent and rank": _stop,
        "a freeze of all its processes": _freeze,
        "a pair's cut": lambda s: bed("cut", *HOSTS[:2]),
    }
    for name, fault in faults.items():
        times, most = [_time_to_go_on(fault) for _ in range(ROUNDS)], 10 if "pair" in name else 2
        verdict(f"at most {most} s", say(f"SSH, from {name} to the next step", times) <= most)


def full_load(hogs=16, seconds=30):
    with _training() as (session, _), contextlib.ExitStack() as stack:
        for _ in range(hogs):
            hog = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(hog.kill)
        time.sleep(seconds)
        lost = len(messages(session, "node_lost") + messages(session, "rank_failed"))
    verdict(f"{lost} nodes given up in {seconds} s beside {hogs} busy processes (0)", not lost)


def _freeze(session):
    node, rank = session.nodes().iloc[0], session.ranks().iloc[0]
    script = f"kill -STOP $(ps -o ppid= -p {node.pid}) {node.pid} {rank.pid}"
    bed("on", node.host, "sh", "-c", script)


def _stop(session):
    node, rank = session.nodes().iloc[0], session.ranks().iloc[0]
    bed("on", node.host, "kill", "-STOP", str(node.pid), str(rank.pid))


@contextlib.contextmanager
def _training():
    with cs.start(cs.SSH(HOSTS[:3]), nodes=3, auto_replace=False, env={"OMP_NUM_THREADS": 1}) as s:
        run = Run("elastic", "small")
        s.run(WORKLOAD, args=run.args)
        run.trains_at(3, 30)
        yield s, run


def _time_to_go_on(fault):
    with _training() as (session, run):
        struck = time.time()
        fault(session)
        took = run.trains_at(2, 1, after=struck) - struck
        bed("heal")
        if fault is _freeze:
            bed("crash", HOSTS[0])
        if subprocess.run(["testbed", "on", HOSTS[0], "true"], check=False).returncode:
            bed("boot", HOSTS[0])
    return took


BENCHMARKS = (ssh_start, slurm_start, partitions, full_load)
