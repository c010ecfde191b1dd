"""How soon a failure is explained, and stacks are taken."""

import contextlib
import time
from pathlib import Path

import clustersession as cs
from tests.benchmarks.local import ROUNDS, say, verdict
from tests.integration.helpers import write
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


def diagnosis(session):
    session.scale(3)
    for name, fault in FAULTS.items():
        script, times = write("failing.py", FAILING.format(fault)), []
        for _ in range(ROUNDS):
            with contextlib.suppress(cs.JobFailed):
                session.run(script, max_restarts=0).wait()
            times.append(time.time() - float(Path("failed").read_text()))
            assert session.job().why().rank == 1
        verdict("at most 3 s", say(f"From {name} to JobFailed", times) <= 3)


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


BENCHMARKS = (diagnosis, stacks)
