"""A flood of lines, queries on what it leaves, a line of 100 MB, and a week of metrics."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

import clustersession as cs
from clustersession.history.thinning import LIMITS
from clustersession.history.writer import Writer
from clustersession.model.metrics import Load
from clustersession.model.orders import Label
from clustersession.model.records import Chunk, Sample
from tests.benchmarks.local import ROUNDS, say, verdict
from tests.integration.helpers import controller_pid, peak_memory, write
from tests.isolation import is_running, until

LINES = int(os.environ.get("LINES_STORED", "10000000"))
RATE, RANKS = 200_000, 16
FLOOD = """
    import os, sys, time
    rank, rate, count = os.environ["RANK"], int(sys.argv[1]), int(sys.argv[2])
    began = time.time()
    for first in range(0, count, 125):
        time.sleep(max(0, began + first / rate - time.time()))
        numbers = range(first, first + 125)
        sys.stdout.write("".join(f"rank {rank} step {n}: loss 0.{n * 7919}\\n" for n in numbers))
    print(f"rank {rank} took {time.time() - began}")
"""


def timed(call, rounds=1, pause=0.0):
    times = []
    for _ in range(rounds):
        time.sleep(pause)
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return times


def cli(session, verb, *words):
    command = [sys.executable, "-m", "clustersession", verb, "--session", session.name, *words]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)


def commands(session, when):
    """The nodes that are killed are spare ones, so that the job goes on."""
    spares = list(session.nodes().node[-3:])
    glances = timed(lambda: session.job().state, 100, 0.03)
    say(f"{when}: job.state", [1000 * each for each in glances], "ms")
    say(f"{when}: `clustersession status`", timed(lambda: cli(session, "status"), ROUNDS))
    say(f"{when}: kill", timed(lambda: session.kill(spares.pop()), 3, 0.3))


def queries(session, job, rare):
    for name, filters in {
        "tail=100": {"tail": 100},
        "rank=3, tail=100": {"rank": 3, "tail": 100},
        "node=, tail=100": {"node": "node-1", "tail": 100},
        "a rank that is silent": {"rank": 9999},
        "grep for rare words": {"grep": rf"rank \d+ step {rare}:"},
        "grep in any case": {"grep": "(?i)out of memory|traceback"},
    }.items():
        say(f"  logs, {name}", timed(lambda filters=filters: job.logs(**filters), 3))
    say("  wait_for(log=) of the last line", timed(lambda: job.wait_for(log="took")))
    say("  `logs --follow --tail 10`", timed(lambda: cli(session, "logs", "-f", "-n", "10")))


def flood(_):
    with cs.start(cs.Local(gpus=0), nodes=10, ranks_per_node=4, warm=False) as session:
        job = session.run(["sh", "-c", "echo; sleep 600"], nodes=4)
        until(lambda: len(job.logs()) == RANKS)
        commands(session, "Quiet")
        job.cancel()
        ours = [psutil.Process(pid) for pid in (controller_pid(session), *session.nodes().pid[:4])]
        before, began = [sum(each.cpu_times()[:2]) for each in ours], time.time()
        job = session.run(write("flood.py", FLOOD), args=[RATE // RANKS, LINES // RANKS], nodes=4)
        job.wait_for(log="step 10000:")
        commands(session, "200,000 lines a second")
        verdict("the flood outlasted those commands", job.state == "running")
        job.wait()
        job.logs(tail=1)
        took = time.time() - began
        used = [sum(p.cpu_times()[:2]) - then for p, then in zip(ours, before, strict=True)]
        print(f"CPU: the controller {used[0] / took:.1%}, 4 agents {sum(used[1:]) / took:.1%}")
        slowest = max(float(text.split()[-1]) for text in job.logs(grep="took").text)
        print(f"Printed at {LINES / slowest:,.0f} lines a second; all stored after {took:.1f} s")
        own = job.logs(rank=5)
        whole = len(own) == LINES // RANKS + 1 and job.logs(grep="[Dd]ropped|missing").empty
        verdict("no line was dropped", whole)
        print(f"{LINES:,} lines from that flood:")
        queries(session, job, 77777)
        search = threading.Thread(target=cli, args=(session, "logs", "--grep", r"(\d)\1{9}"))
        began, glances = time.time(), []
        search.start()
        while search.is_alive():
            glances += timed(lambda: job.state, pause=0.01)
        say("  `logs --grep` of a pattern without plain text", [time.time() - began])
        say("  job.state meanwhile", [1000 * each for each in glances], "ms")


def trickle(_):
    """The worst case for the index: each line has come by itself, as in a long run."""
    count = LINES // 10
    with cs.start(cs.Local(gpus=0), warm=False) as session:
        (job := session.run(["true"])).wait()
        (controller := psutil.Process(controller_pid(session))).kill()
        until(lambda: not is_running(controller.pid))
        writer = Writer(session._async._connection.folder.path)
        for number in range(count):
            step, rank = divmod(number, 512)
            text = b"rank %d step %d: %s\n" % (rank, step, b"took" if number == count - 1 else b"-")
            writer.add_lines(Chunk(0, step, Label(1, 1, rank), f"node-{rank // 8}", "stdout", text))
            if number % 10_000 == 0:
                writer.commit()
        writer.close()
        print(f"{count:,} lines that 512 ranks printed one at a time:")
        assert job.state == "succeeded"
        queries(session, job, 77)


def long_line(_):
    with cs.start(cs.Local(gpus=0), warm=False) as session:
        session.run(["echo"]).wait()
        session.logs()
        pids = {"agent": session.nodes().pid[0], "controller": controller_pid(session)}
        pids["client"] = os.getpid()
        for pid in pids.values():
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak so far
        before = {name: peak(pid) for name, pid in pids.items()}
        line = "head -c 100000000 /dev/zero | tr '\\0' x"
        job = session.run(["sh", "-c", f"{line}; echo; {line}"])
        say("Two lines of 100 MB, printed and read", timed(lambda: (job.wait(), job.logs())))
        growth = (f"{name} {peak(pid) - before[name]:+.0f}" for name, pid in pids.items())
        print(f"  peak memory, in MiB: {', '.join(growth)}")


def peak(pid):
    return peak_memory(pid) / 2**20


def week(_):
    """Only one second in 512 is fed, since thinning leaves none of the others in the end."""
    with tempfile.TemporaryDirectory() as folder:
        writer, times = Writer(Path(folder)), []
        for second in range(0, 7 * 86400, 512):
            samples = [Sample(second, Label(1, 1, r), Load(99.5, 1 << 30)) for r in range(512)]
            began = time.perf_counter()
            for node in range(64):
                writer.add_samples(f"node-{node}", samples[8 * node : 8 * node + 8])
            writer.commit()
            times.append(1000 * (time.perf_counter() - began))
        [(rows,)] = writer.database.execute("SELECT COUNT(*) FROM metrics")
        writer.close()
        size = Path(folder, "history.sqlite").stat().st_size >> 20
    say("Storing a second of 512 ranks' load, under the limit", times[:500], "ms")
    say("The same while thinning", times[-200:], "ms")
    verdict(f"a week leaves {rows:,} rows in {size} MiB", rows <= LIMITS["metrics"].rows)


BENCHMARKS = (flood, trickle, long_line, week)
