"""The panel and the dashboard, in real JupyterLab and chromium."""

import contextlib
import os
import random
import signal
import time
from dataclasses import replace
from pathlib import Path

import clustersession as cs
from clustersession.history import reader
from clustersession.history.writer import Writer
from clustersession.model.orders import Label
from clustersession.model.records import Chunk
from clustersession.protocol.requests import ReadCurves
from tests.benchmarks.local import ROUNDS, say, verdict
from tests.browser.lab import Lab, Server, button, chromium
from tests.integration.helpers import controller_pid, write
from tests.isolation import is_running, until

WATCH_SECONDS = int(os.environ.get("WATCH_SECONDS", "120"))
COMPARED_RUNS = int(os.environ.get("COMPARED_RUNS", "20"))
COMPARED_STEPS = int(os.environ.get("COMPARED_STEPS", "100000"))
LONG_RUN = """
import random, sys
import clustersession as cs
seed, steps = map(int, sys.argv[1:])
for step in range(steps):
    loss = 3 / (1 + (1 + seed) * 20 * step / steps) ** 0.5
    cs.report(step, loss=loss * random.lognormvariate(0, 0.05))
"""
UNTIL_DRAWN = """
async (all, lines) => {
  const began = performance.now();
  all.click();
  do await new Promise(requestAnimationFrame);
  while (!document.querySelector(`[data-lines="${lines}"] canvas`));
  await new Promise(requestAnimationFrame);
  return performance.now() - began;
}
"""
STAMPS = """
import os, random, time
while True:
    time.sleep(0.3 * random.random())
    print(f"printed {time.time()}")
"""
ARRIVALS = """
window.delays = [];
new MutationObserver((changes) => {
  const added = changes.flatMap((change) => [...change.addedNodes]);
  const stamps = added.flatMap((row) => /printed ([\\d.]+)/.exec(row.textContent)?.[1] ?? []);
  requestAnimationFrame(() => delays.push(...stamps.map((stamp) => Date.now() / 1000 - stamp)));
}).observe(document.querySelector(".cs-log"), { childList: true });
"""
LIGHT_RANK = """
import os, random, time
import clustersession as cs
rank, began = int(os.environ["RANK"]), time.time()
for step in range(10**6):
    time.sleep(1.6 if rank == 137 else 1)
    loss = 2 / (1 + step / 40) + random.random() / 5
    cs.report(step, loss=loss, total_steps=20_000)
    print(f"step {step}: loss {loss:.4f} on rank {rank}")
"""


@contextlib.contextmanager
def open_lab():
    folder = Path(f"lab-{time.time_ns()}").absolute()
    folder.mkdir()
    server = Server(folder)
    try:
        with chromium() as browser:
            yield Lab(browser, server)
    finally:
        server.stop()


def open_dashboard(lab, session):
    record = session._async._connection.folder.record()
    lab.command("clustersession:open-dashboard", name=session.name, id=record.id)
    lab.page.locator('[data-chart="CPU"] canvas').wait_for()
    lab.page.locator(".cs-log > div").first.wait_for()


def print_to_page(session):
    session.scale(3)
    job = session.run(write("stamps.py", STAMPS))
    with open_lab() as lab:
        open_dashboard(lab, session)
        lab.page.evaluate(ARRIVALS)
        lab.page.wait_for_function("delays.length >= 500", polling=1000)
        delays = sorted(lab.page.evaluate("delays"))
    job.cancel()
    say("From a rank's print to the page", delays)
    worst = delays[len(delays) * 99 // 100]
    verdict(f"{worst:.3f} s at the 99th percentile (under 0.3)", worst < 0.3)


@contextlib.contextmanager
def crowd():
    """512 real ranks on 16 nodes, and before them a made-up hour like their last seconds."""
    with cs.start(cs.Local(gpus=0), nodes=16, ranks_per_node=32, warm=False, name="crowd") as s:
        s.run(write("light.py", LIGHT_RANK))
        until(lambda: time.sleep(2) or (s.ranks().step.fillna(0) > 10).sum() == 512, 600)
        os.kill(controller := controller_pid(s), signal.SIGKILL)
        until(lambda: not is_running(controller))
        add_an_hour(Writer(s._async._connection.folder.path))
        until(lambda: time.sleep(2) or (s.ranks().step.fillna(0) > 20).sum() == 512, 600)
        yield s
        assert s.job().attempt == 1, "a node was taken for dead"


def add_an_hour(writer):
    recent = reader.answer(writer.folder, writer.database, ReadCurves((1,), 1000)).curves
    lines = b"".join(b"step 1: loss 0.5000 on rank %d\n" % rank for rank in range(512))
    for second in range(1, 3601):
        when = recent[0].points[0].time - 3601 + second
        points = {c.name: replace(random.choice(c.points[-5:]), time=when) for c in recent}
        writer.add_points(1, points)
        writer.add_lines(Chunk(0, when, Label(1, 1, 0), "node-0", "stdout", lines))
    writer.commit()
    writer.close()


def many_ranks(_):
    with crowd() as session, open_lab() as lab:
        page, received, openings = lab.page, [], []
        page.on(
            "websocket",
            lambda socket: socket.on("framereceived", lambda text: received.append(len(text))),
        )
        for _ in range(ROUNDS):
            lab.command("application:close-all")
            page.locator(".cs-tab").wait_for(state="detached")
            began = time.time()
            open_dashboard(lab, session)
            openings.append(time.time() - began)
        verdict("under 2 s", say("512 ranks and an hour: opening the dashboard", openings) < 2)
        devtools, heaps, before = page.context.new_cdp_session(page), [], sum(received)
        began = time.time()
        for _ in range(4):
            page.wait_for_timeout(1000 * WATCH_SECONDS / 4)
            devtools.send("HeapProfiler.collectGarbage")
            heaps.append(devtools.send("Runtime.getHeapUsage")["usedSize"] / 1e6)
        rate = (sum(received) - before) / (time.time() - began) / 1000
        verdict(f"{rate:.0f} kB/s (under 100)", rate < 100)
        quarters = ", ".join(f"{heap:.1f}" for heap in heaps)
        verdict(f"the page's heap is level: {quarters} MB", heaps[-1] < 1.05 * heaps[0])


def comparing(_):
    """Real jobs that report as fast as they can. Their session is compared live, and ended."""
    script = write("long.py", LONG_RUN)
    with cs.start(cs.Local(gpus=0), warm=False, name="runs") as session, open_lab() as lab:
        for seed in range(COMPARED_RUNS):
            session.run(script, args=[seed, COMPARED_STEPS]).wait()
        what = f"Comparing {COMPARED_RUNS} runs of {COMPARED_STEPS:,} steps"
        verdict("under 1 s", say(f"{what}, live", compare_times(lab, session)) < 1)
        session.stop()
        verdict("under 1 s", say(f"{what}, ended", compare_times(lab, session)) < 1)


def compare_times(lab, session):
    """From a click that chooses all jobs to the frame after their lines are drawn."""
    record = session._async._connection.folder.record()
    request = {"view": "Compare"}
    lab.command("clustersession:open-dashboard", name=session.name, id=record.id, request=request)
    times = []
    for _ in range(ROUNDS):
        button(lab.page, "None").click()
        lab.page.get_by_label("Value", exact=True).locator("option").first.wait_for(
            state="detached"
        )
        times.append(button(lab.page, "All").evaluate(UNTIL_DRAWN, COMPARED_RUNS) / 1000)
    button(lab.page, "All").click()
    lab.picture("compare-many")
    lab.clear()
    return times


BENCHMARKS = (print_to_page, many_ranks, comparing)
