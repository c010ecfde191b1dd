"""Start-up and partitions in the test bed."""

import subprocess
import sys
import time
from datetime import datetime

import clustersession as cs
from tests.benchmarks.launchers import WORKLOAD, Run
from tests.benchmarks.local import ROUNDS, say, verdict
from tests.cluster.bed import HOSTS, bed, output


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
    faults = {"a crash": ("crash", 1), "a node's cut": ("cut", 1), "a pair's cut": ("cut", 2)}
    for name, (fault, count) in faults.items():
        times = [_time_to_go_on(fault, count) for _ in range(ROUNDS)]
        verdict("at most 10 s", say(f"SSH, from {name} to the next step", times) <= 10)


def _time_to_go_on(fault, count):
    with cs.start(cs.SSH(HOSTS[:3]), nodes=3, auto_replace=False, env={"OMP_NUM_THREADS": 1}) as s:
        run = Run("elastic", "small")
        s.run(WORKLOAD, args=run.args)
        run.trains_at(3, 30)
        struck = time.time()
        bed(fault, *HOSTS[:count])
        took = run.trains_at(2, 1, after=struck) - struck
        bed("boot", HOSTS[0]) if fault == "crash" else bed("heal")
    return took


BENCHMARKS = (ssh_start, slurm_start, partitions)
