"""Looking inside a running job: breakpoints and profiles."""

import io
import json
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pexpect
import pytest

import clustersession as cs
from clustersession.client.background_loop import run_blocking
from clustersession.runtimes.cells.client import run_cell
from tests.integration.helpers import (
    FOREVER,
    PATIENCE,
    kill_controller,
    messages,
    printed,
    write,
)
from tests.isolation import until

ORDINARY = """
    import datetime, os, sys, time
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=int(sys.argv[1])))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    step = 0
    while True:
        with torch.profiler.record_function("augment"):
            time.sleep(0.05 * dist.get_rank())
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
        step += 1
        # more
"""
ELASTIC = """
    import torch
    from clustersession import elastic

    model = torch.nn.Linear(8, 8)
    loop = elastic.Loop(model, torch.optim.SGD(model.parameters(), lr=0.0), checkpoint="saved")
    for step in loop.steps(10**9, batch_size=6):
        with step:
            loop.model(torch.ones(2, 8)).sum().backward()
            # more
            step.update()
"""


@pytest.fixture
def typing(monkeypatch):
    return lambda *lines: monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join([*lines, ""])))


def stopped(session, count):
    until(lambda: (session.ranks().state == "breakpoint").sum() == count)


def test_peers_outwait_a_breakpoint_and_see_what_was_changed_there(trio, typing, capsys):
    at_three = """if step == 3:
            scale = 1
            if dist.get_rank() == 1:
                breakpoint()
            dist.all_reduce(total := torch.tensor(scale))
            sys.exit(print("total", total.item()))"""
    script = write("train.py", ORDINARY.replace("# more", at_three))
    job = trio.run(script, args=[2], nodes=2, max_restarts=0)
    stopped(trio, 1)
    assert job.state == "paused"
    assert "Rank 1 is stopped at train.py:2" in messages(trio, "breakpoint", job)[0]
    with pytest.raises(cs.BadInput, match="not at a breakpoint, only rank 1"):
        job.debug(rank=0)  # which takes longer than the script's time limit
    typing("p step * 14", "where", "scale = 10", "run")
    job.debug()
    shown = capsys.readouterr().out
    assert "(Pdb) 42\n" in shown
    assert ("<module>()" in shown, "clustersession/rank" in shown) == (True, False)
    assert "cannot start again" in shown
    assert "stays stopped" in shown
    kill_controller(trio)
    typing("p scale", "next", "continue")
    job.debug(1)
    assert "(Pdb) 10\n" in capsys.readouterr().out
    job.wait(PATIENCE)
    assert (printed(job), job.attempt, job.why()) == (["total 11"] * 2, 1, None)
    with pytest.raises(cs.BadInput, match="has ended"):
        job.debug()


def test_a_stopped_loop_is_no_hang_and_is_cancelled_with_its_checkpoint(trio):
    stops = ELASTIC.replace("# more", "if step.index >= 2: breakpoint()")
    job = trio.run(write("train.py", stops), nodes=2, hang_timeout=3, max_restarts=0)
    stopped(trio, 2)
    job.resume(PATIENCE)
    job.wait_for(step=2, timeout=PATIENCE)
    stopped(trio, 2)
    with pytest.raises(cs.BadInput, match="paused"):
        job.profile()
    with pytest.raises(cs.Timeout, match="Ranks 0-1 are stopped at train"):
        job.wait(6)
    assert (job.attempt, job.why()) == (1, None)
    job.cancel(timeout=PATIENCE)
    assert list(Path("saved").glob("*.pt"))


def test_a_terminal_that_follows_a_job_gets_the_prompt(trio):
    script = write("count.py", "import pdb\nfor n in range(3):\n    pdb.set_trace()\nprint('end')")
    argv = ["-m", "clustersession", "run", "-s", trio.name, "--nodes", "1", str(script)]
    with pexpect.spawn(sys.executable, argv, timeout=PATIENCE, encoding="utf-8") as terminal:
        for line in ("c", "p f'n is {n}'", "q"):
            terminal.expect_exact("(Pdb) ")
            terminal.sendline(line)
        assert "'n is 1'" in terminal.before
        terminal.expect_exact("] end")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0


def test_the_verb_finds_the_stopped_job_also_under_a_plain_command(trio):
    job = trio.run([sys.executable, "-c", "x = 6; breakpoint(); print('went on')"], nodes=1)
    trio.run(FOREVER, nodes=1)
    stopped(trio, 1)
    argv = [sys.executable, "-m", "clustersession", "debug", "-s", trio.name]
    shown = subprocess.check_output(argv, input="p x * 7\nc\n", text=True, timeout=PATIENCE)
    job.wait(PATIENCE)
    assert ("42" in shown, printed(job)) == (True, ["went on"])


def test_a_profile_of_an_ordinary_script_shows_the_slow_rank(trio):
    job = trio.run(write("train.py", ORDINARY), args=[600], nodes=2)
    taken = job.profile(steps=4, timeout=PATIENCE)
    table = taken.table.set_index(["name", "rank"])
    assert table.calls["augment"].tolist() == table.calls["gloo:all_reduce"].tolist() == [4, 4]
    assert table.self_ms["augment", 1] >= 200 > table.self_ms["augment", 0]
    assert table.calls["Optimizer.step#SGD.step"].tolist() == [4, 4]
    assert (table.self_ms >= -0.01).all()
    events = json.loads(taken.trace.read_text())["traceEvents"]
    named = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert [name.split(" on ")[0] for name in named.values()] == ["rank 0", "rank 1"]
    assert {event["pid"] for event in events} == named.keys()
    assert sum(event.get("cat") == "step" for event in events) == 8
    options = ["-s", trio.name, "--steps", "1", "--ranks", "1", "-o", "one.json", "--json"]
    said = json.loads(
        subprocess.check_output([sys.executable, "-m", "clustersession", "profile", *options])
    )
    assert ({row["rank"] for row in said["table"]}, Path(said["trace"]).name) == ({1}, "one.json")
    assert (job.attempt, job.logs(grep="(?i)profil|kineto").text.tolist()) == (1, [])
    for wrong, words in (
        ({"ranks": [2]}, "no rank 2; it has ranks 0-1"),
        ({"ranks": []}, "empty"),
        ({"steps": 0}, "steps"),
        ({"path": "nowhere/trace.json"}, "no such folder"),
    ):
        with pytest.raises(cs.BadInput, match=words):
            job.profile(**wrong)
    with pytest.raises(cs.BadInput, match="code has no breakpoint"):
        job.debug()


def test_a_loop_and_a_script_that_only_reports_are_profiled_side_by_side(trio):
    def infer():
        import torch

        for step in range(10**9):
            torch.ones(8, 8).matmul(torch.ones(8, 8))
            cs.report(step)
            time.sleep(0.01)

    loop, other = trio.run(write("train.py", ELASTIC), nodes=2), trio.run(infer, nodes=1)
    for job, name, calls in ((loop, "aten::linear", [5, 5]), (other, "aten::matmul", [5])):
        table = job.profile(timeout=PATIENCE).table
        assert table[table.name == name].calls.tolist() == calls
    assert loop.attempt == 1


def test_a_profile_that_cannot_be_taken_says_why_and_harms_nothing(trio):
    own = "with torch.profiler.profile():\n            optimizer.step()"
    job = trio.run(
        write("train.py", ORDINARY.replace("optimizer.step()", own)), args=[600], nodes=1
    )
    with pytest.raises(cs.ClusterError, match="rank 0, since the script runs a profiler"):
        job.profile(timeout=PATIENCE)
    assert (job.state, job.attempt) == ("running", 1)
    with pytest.raises(cs.BadInput, match="plain command"):
        trio.run(FOREVER, nodes=1).profile(timeout=PATIENCE)


def test_a_loaders_workers_stop_in_turn_and_a_script_that_ends_gives_its_steps(
    trio, typing, capsys
):
    script = """
        import torch

        class Data(torch.utils.data.Dataset):
            def __getitem__(self, index):
                if index < 2:
                    breakpoint()
                return torch.ones(2)

        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters())
        batches = list(torch.utils.data.DataLoader(Data(), sampler=range(4), num_workers=2))
        while not hasattr(torch.optim.Optimizer._optimizer_step_code, "__wrapped__"):
            pass  # until the profile is asked for
        for batch in batches:
            model(batch).sum().backward()
            optimizer.step()
    """
    job = trio.run(write("train.py", script), nodes=1)
    for _ in range(2):
        typing("p f'sample {index}'", "interact", "b", "c")
        job.debug(timeout=PATIENCE)
    assert sorted(re.findall(r"sample \d", capsys.readouterr().out)) == ["sample 0", "sample 1"]
    table = job.profile(timeout=PATIENCE).table
    assert table[table.name == "aten::linear"].calls.tolist() == [3]
    job.wait(PATIENCE)


def test_a_background_cell_can_be_profiled_and_debugged(trio, typing, capsys):
    trio.scale(1, timeout=PATIENCE)
    source = textwrap.dedent(ELASTIC).replace("# more", "if os.path.exists('halt'): breakpoint()")
    cell = trio._async._cell(f"import os\n{source}", "background", None, True)
    run_blocking(run_cell(trio._async._connection, cell))
    job = trio.job()
    assert "aten::linear" in set(job.profile(2, timeout=PATIENCE).table.name)
    Path("halt").touch()
    typing("p loop.world_size + 41", "quit")
    job.debug(timeout=PATIENCE)
    assert "42" in capsys.readouterr().out
    job.wait_for(step=job.step + 5, timeout=PATIENCE)
