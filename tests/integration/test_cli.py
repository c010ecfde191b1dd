import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import clustersession as cs
from tests.integration.helpers import PATIENCE, write

COMMAND = [sys.executable, "-m", "clustersession"]
WAIT = """
import os, time, clustersession as cs
cs.report(step=1, loss=0.25)
print("[bold]waiting")
while not os.path.exists("go"):
    time.sleep(0.01)
print("done")
"""


def cli(*words, status=0):
    done = subprocess.run([*COMMAND, *words], capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    assert "clustersession/frontends" not in done.stderr
    return done


@pytest.fixture
def session():
    cli("up", "--nodes", "2", "--name", "cli", "--no-warm")
    yield cs.attach("cli")
    cli("down", "--session", "cli")


def test_the_verbs_on_nodes(session):
    cli("kill", "--session", "cli", "node-0")
    cli("scale", "3")
    cli("restart", "node-1")
    nodes = json.loads(cli("status", "--json").stdout)["nodes"]
    assert [(n["node"], n["restarts"]) for n in nodes] == [
        ("node-1", 1),
        ("node-2", 0),
        ("node-3", 0),
    ]
    assert "3 of 3 nodes ready" in cli("status").stdout
    assert "node-0 was killed on request." in cli("events").stdout
    assert [s["name"] for s in json.loads(cli("ls", "--json").stdout) if s["state"] == "ready"] == [
        "cli"
    ]
    assert cli("kill", "node-9", status=2).stderr.startswith("Error: Session 'cli' has no node")


def test_run_takes_torchruns_flags_and_passes_the_rest_on(session):
    write("show.py", "import os, sys; print(os.environ['WORLD_SIZE'], *sys.argv[1:])")
    flags = ["--nnodes", "1:4", "--nproc-per-node", "2", "--max-restarts", "1"]
    lines = cli("run", *flags, "show.py", "--json", "-h").stdout.splitlines()
    assert sorted(lines) == [f"[{rank} node-{rank // 2}] 4 --json -h" for rank in range(4)]
    assert json.loads(cli("logs", "--rank", "3", "--json").stdout)["text"] == "4 --json -h"


@pytest.mark.parametrize(("code", "status"), [("exit(7)", 7), ("1 / 0", 1), ("os.abort()", 134)])
def test_run_exits_with_the_jobs_status(session, code, status):
    done = cli("run", "--nnodes", "1", write("end.py", f"import os; {code}"), status=status)
    assert "Error: Rank 0 on node-0" in done.stderr
    assert json.loads(cli("why", "--json").stdout)["rank"] == 0


def test_ctrl_c_leaves_the_job_running_and_says_how_to_cancel(session):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    interruptible = ["env", "--default-signal=INT"]  # a test run in the background ignores it
    with subprocess.Popen(
        [*interruptible, *COMMAND, "run", write("wait.py", WAIT)], **pipes
    ) as run:
        assert "waiting" in run.stdout.readline()
        run.send_signal(signal.SIGINT)
        advice = run.communicate(timeout=PATIENCE)[1]
    assert (run.returncode, session.job().state) == (130, "running")
    cli(*advice.partition("To cancel it:  clustersession")[2].splitlines()[0].split())
    assert session.job().state == "cancelled"


def test_logs_follows_a_detached_job_to_its_end(session):
    assert "clustersession cancel" in cli("run", "--detach", write("wait.py", WAIT)).stdout
    with subprocess.Popen(
        [*COMMAND, "logs", "-f", "-r", "1"], stdout=subprocess.PIPE, text=True
    ) as logs:
        assert logs.stdout.readline() == "[1 node-1] [bold]waiting\n"
        Path("go").touch()
        assert logs.stdout.read() == "[1 node-1] done\n"
    assert logs.returncode == 0


def test_top_shows_load_values_and_logs_on_a_terminal(session):
    session.run(write("wait.py", WAIT))
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120", "LINES": "40"}
    with subprocess.Popen([*COMMAND, "top"], stdout=theirs, env=env) as top:
        seen = b""
        while not all(part in seen for part in (b" MB", b"loss 0.25", b"[bold]waiting")):
            seen += os.read(ours, 65536)
        top.terminate()
    os.close(ours)
    os.close(theirs)
    assert b"node-1" in seen


def test_run_without_a_session_makes_one_for_the_job():
    cli("run", "missing.py", status=2)
    done = cli("run", "--nnodes", "1", "--no-python", "sh", "-c", "echo $WORLD_SIZE")
    assert done.stdout == "[0 node-0] 1\n"
    assert {session.state for session in cs.sessions()} == {"stopped"}


def test_the_demo_ends_where_an_undisturbed_run_does():
    output = cli("demo").stdout
    assert all(part in output for part in ("was killed", "Scaling from 2 to 3", "is restarting"))
    accuracy = output.partition("\nHeld-out accuracy: ")[2].partition("%")[0]
    assert float(accuracy) > 90
