"""Several jobs in one session: the queue, sweeps, and what stays apart."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import clustersession as cs
from tests.integration.helpers import (
    FOREVER,
    PATIENCE,
    kill_controller,
    messages,
    printed,
    write,
)
from tests.isolation import until

COUNT = """
    import os, sys, time
    import clustersession as cs

    print("I am", sys.argv[1])
    step = 0
    while not os.path.exists(f"stop-{sys.argv[1]}"):
        step += int(sys.argv[2])
        cs.report(step=step, pace=int(sys.argv[2]))
        time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def _session(home):
    with cs.start(cs.Local(gpus=0), nodes=3, warm=False, name="shared") as session:
        yield session


@pytest.fixture
def session(_session):
    _session.scale(3, timeout=PATIENCE)
    yield _session
    for job in reversed(_session.jobs()):
        job.cancel(timeout=PATIENCE)


def command(*words):
    argv = [sys.executable, "-m", "clustersession", *words]
    return subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False)


def test_jobs_stay_apart_through_a_kill_and_a_new_controller(session):
    script = write("count.py", COUNT)
    fast = session.run(script, args=["a", 1000], nodes=2, name="fast")
    slow = session.run(script, args=["b", 1], nodes=1, name="slow")
    queued = session.run(script, args=["c", 1], nodes=2)
    fast.wait_for(step=1000, timeout=PATIENCE)
    slow.wait_for(step=20, timeout=PATIENCE)
    assert (fast.name, queued.name, queued.state) == ("fast", "count.py", "pending")
    before = session.ranks().query(f"job == {slow.id}").pid.tolist()
    victim = session.nodes().query(f"job == {fast.id}").node.iloc[0]
    session.kill(victim, replace=True, timeout=PATIENCE)
    until(lambda: fast.attempt == 2 and len(session.ranks()) == 3)
    kill_controller(session)
    slow.wait_for(step=slow.step + 5, timeout=PATIENCE)
    assert session.ranks().query(f"job == {slow.id}").pid.tolist() == before
    assert (slow.attempt, slow.why(), messages(session, "kill", slow)) == (1, None, [])
    assert (printed(slow), set(slow.history().pace)) == (["I am b"], {1})
    assert f"{fast.id} (fast), {slow.id} (slow). Choose" in command("cancel").stderr
    assert f"job {queued.id} (count.py): pending. It needs 2 nodes" in command("attach").stdout
    assert f"[job {slow.id}: 0 " in command("logs").stdout
    Path("stop-a").touch()
    queued.wait_for(step=1, timeout=PATIENCE)
    assert (fast.state, slow.state) == ("succeeded", "running")
    assert command("cancel", "--all").stdout.count("cancelled") == 2
    assert (reported_nodes(slow), reported_nodes(fast)) == (
        ["ready"],
        ["released", "ready", "ready"],
    )


def reported_nodes(job):
    command("report", "--job", str(job.id), "r.html")
    return re.findall(r"; now (\w+)", Path("r.html").read_text())


def test_a_hang_and_a_failure_are_their_own_jobs(session):
    counting = session.run(write("count.py", COUNT), args=["a", 1], nodes=1)
    stuck = "import time, clustersession as cs; cs.report(step=1); time.sleep(600)"
    hung = session.run(write("stuck.py", stuck), nodes=1, hang_timeout=2, max_restarts=0)
    with pytest.raises(cs.JobFailed) as failure:
        hung.wait(PATIENCE)
    assert failure.value.diagnosis.kind == "hang"
    assert (counting.state, counting.why()) == ("running", None)
    with pytest.raises(cs.BadInput, match="using the ranks"):
        session.execute("1")


def test_a_sweep_of_a_function_ends_in_one_table(session):
    def train(scale, lr, name):
        cs.report(step=1, loss=scale * lr, name=7)
        return name

    async def sweep():
        grid = {"--lr": [0.5, 2], "name": "ab".partition("b")[:2]}
        jobs = await (await cs.aio.attach("shared")).sweep(train, grid, args=[10], name="try")
        return jobs, [await job.wait(PATIENCE) for job in jobs]

    jobs, results = asyncio.run(sweep())
    assert results == [["a"], ["b"], ["a"], ["b"]]
    table = session.history().query(f"job >= {jobs[0].id}")
    assert table[["job", "name", "args", "loss", "reported_name"]].iloc[2].tolist() == [
        *(jobs[2].id, "try lr=2 name=a", "10, lr=2, name='a'", 20, 7)
    ]


def test_a_sweep_on_the_command_line_fails_unless_all_succeed(session):
    script = "import sys, clustersession as cs; cs.report(0, n=1); sys.exit(sys.argv[3] == '2')"
    grid = ["-g", "--lr=1,2", "-g", "model.size=s"]
    ran = command("sweep", *grid, "--json", write("one.py", script), "a b")
    assert (ran.returncode, "1 of 2 jobs did not succeed" in ran.stderr) == (1, True)
    first, second = json.loads(ran.stdout)
    assert (first["args"], first["state"]) == ("'a b' --lr 1 model.size=s", "succeeded")
    assert (second["name"], second["state"]) == ("lr=2 model.size=s", "failed")
    heading, row = command("history", "--job", str(first["id"])).stdout.splitlines()
    assert heading.startswith("job,name,args,time,")
    assert row.startswith(f"{first['id']},lr=1 model.size=s,")
    assert len(json.loads(command("jobs", "--json").stdout)) == second["id"]


@pytest.mark.parametrize(
    ("grid", "options", "words"),
    [
        ({}, {}, "empty"),
        ({"--lr": []}, {}, "no values for --lr"),
        ({"--lr": "0.1"}, {}, "list of values"),
        ({"--lr 1": [1]}, {}, "argument's name"),
        (["--lr"], {}, "list of dicts"),
        ({"--a": range(10**9)}, {}, "1,000 jobs"),
        ({"--a": [1]}, {"node": 1}, "did you mean 'nodes'"),
        ({"--a": [1]}, {"nodes": 9}, "scale it up"),
        ({"--a": [1]}, {"name": "a\nb"}, "one line"),
    ],
)
def test_a_bad_sweep_starts_nothing(session, grid, options, words):
    before = len(session.jobs())
    with pytest.raises(cs.BadInput, match=words):
        session.sweep(FOREVER, grid, **options)
    assert len(session.jobs()) == before


def test_a_sweep_that_fails_midway_leaves_nothing_running(session):
    with pytest.raises(cs.BadInput):
        session.sweep(FOREVER[:1], [{"--a": True}, {"--a": "x" * (1 << 20)}])
    until(lambda: session.job().state in ("cancelled", "failed"))
    assert session.job().name == "a=True"
