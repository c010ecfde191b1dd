"""Failures, as real processes. `test_corpus.py` has those that are drawn from public reports."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import clustersession as cs
from tests.integration.helpers import PATIENCE, messages, ranks_when, write
from tests.isolation import until

TRAINING = """\
import ctypes, datetime, os, time, torch, torch.distributed as dist
import clustersession as cs
dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds={timeout}))
dist.barrier()
for step in range(10):
    if dist.get_rank() == 1 and step == 5 and os.environ["CLUSTERSESSION_ATTEMPT"] == "1":
        {fault}
    dist.all_reduce(torch.ones(1), group=group)
    cs.report(step)
dist.destroy_process_group()
"""


def run_with(session, fault, timeout=600, **options):
    return session.run(write("train.py", TRAINING.format(fault=fault, timeout=timeout)), **options)


def failure_of(job):
    with pytest.raises(cs.JobFailed) as failure:
        job.wait(PATIENCE)
    assert str(failure.value) == str(job.why())
    return failure.value.diagnosis


def verb(*words):
    argv = [sys.executable, "-m", "clustersession", *map(str, words)]
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize(
    ("fault", "kind", "evidence"),
    [
        ("{}['caption']", "exception", "KeyError: 'caption'"),
        ("ctypes.string_at(0)", "segfault", 'train.py", line 8'),
        ("os._exit(0)", "collective_timeout", ""),
        ("os.kill(os.getpid(), 19)", "hang", ""),
    ],
)
def test_a_real_fault_is_blamed_on_its_rank(trio, fault, kind, evidence):
    found = failure_of(run_with(trio, fault, max_restarts=0))
    assert (found.kind, found.rank) == (kind, 1)
    assert evidence in found.evidence


def test_a_rank_that_lets_the_others_time_out_is_named_with_its_line(trio):
    found = failure_of(run_with(trio, "time.sleep(600)", timeout=5))
    assert (found.kind, found.rank) == ("collective_timeout", 1)
    assert "is at train.py:8" in found.summary


def test_a_syntax_error_is_an_exception(trio):
    found = failure_of(trio.run(write("typo.py", "def oops(:"), nodes=1))
    assert (found.kind, "raised SyntaxError" in found.summary) == ("exception", True)


@pytest.fixture
def small_cgroup():
    """The file to write a pid to, for 256 MiB and no swap."""
    for root, limit in (("/sys/fs/cgroup/memory", "limit_in_bytes"), ("/sys/fs/cgroup", "max")):
        group = Path(root, f"clustersession-test-{os.getpid()}")
        with contextlib.suppress(OSError):
            group.mkdir()
            try:
                if (group / f"memory.{limit}").exists():
                    (group / f"memory.{limit}").write_text(str(256 << 20))
                    for name in ("memory.swappiness", "memory.swap.max"):
                        with contextlib.suppress(OSError):
                            (group / name).write_text("0")
                    yield group / "cgroup.procs"
                    return
            finally:
                group.rmdir()
    pytest.skip("needs the right to make a memory cgroup")


def test_a_cgroups_kill_is_foretold_and_then_explained(small_cgroup, light):
    def leak(procs):
        import time

        Path(procs).write_text("0")
        hoard = []
        while True:
            if len(hoard) < 215 or os.path.exists("warned"):
                hoard.append(b"x" * 2**20)
            time.sleep(0.07)

    job = light.run(leak, args=[small_cgroup], nodes=1, max_restarts=0)
    assert "heading for its memory limit" in until(lambda: messages(light, "memory_rising"))[0]
    assert (until(job.why).kind, job.why().rank, job.state) == ("memory_rising", 0, "running")
    Path("warned").touch()
    found = failure_of(job)
    assert found.kind == "host_oom"
    assert "of 256 MiB, rising for" in found.summary


def test_a_sudden_leap_is_explained_and_a_neighbours_is_not_taken_for_ours(small_cgroup, light):
    leap = f"open({str(small_cgroup)!r}, 'w').write('0'); hoard = b'x' * 2**30"
    job = light.run([sys.executable, "-c", leap], nodes=1, max_restarts=0)
    assert failure_of(job).kind == "host_oom"
    job = light.run(["sleep", "600"], nodes=1, max_restarts=0)
    until(lambda: job.id in set(light.metrics().job))
    assert subprocess.run([sys.executable, "-c", leap], check=False).returncode == -signal.SIGKILL
    os.kill(int(light.ranks().pid[0]), signal.SIGKILL)
    assert failure_of(job).kind == "killed"


@pytest.mark.slow
def test_a_hang_is_reported_and_left_alone_until_it_passes(trio):
    job = run_with(trio, "while not os.path.exists('go'): time.sleep(0.05)")
    found = until(job.why, PATIENCE)
    assert (found.kind, found.rank, job.state) == ("hang", 1, "running")
    assert "2 ranks wait in all_reduce at train.py:9; rank 1 is at train.py:8" in found.summary
    assert [group.ranks for group in job.stacks().groups] == [[0, 2], [1]]
    assert "ranks 0,2 on" in verb("stacks", "--session", trio.name)
    Path("go").touch()
    job.wait(PATIENCE)
    assert (job.why(), job.attempt) == (None, 1)


def test_a_running_cell_has_stacks(trio):
    code = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)"
    with ThreadPoolExecutor() as pool:
        cell = pool.submit(trio.execute, code)
        try:
            until(lambda: set(trio.ranks().state) == {"running"})
            until(lambda: "all 3 ranks are at" in verb("why", "--session", trio.name))
            assert "line 2, in <module>" in verb("stacks", "--session", trio.name)
        finally:
            Path("go").touch()
        cell.result()


def test_a_cell_whose_ranks_disagree_on_a_size_is_ended_with_that_cause(trio):
    trio.execute("import torch, torch.distributed as dist\nkept = rank")
    with pytest.raises(cs.ClusterError) as failure:
        trio.execute("t = torch.ones(rank + 1); dist.all_reduce(t)")
    assert "all_reduce of float[2] on rank 1" in str(failure.value)
    assert "rank 0 has finished" in str(failure.value)
    assert trio.execute("dist.barrier(); kept") == [0, 1, 2]


@pytest.mark.slow
def test_a_cell_that_waits_for_a_rank_with_a_dead_thread_says_so(trio, capsys):
    code = """
import threading, time, os, torch.distributed as dist
if rank == 2:
    threading.Thread(target=lambda: 1 / 0, name="reader").start()
    while not os.path.exists("go"): time.sleep(0.05)
dist.barrier()
"""
    said = []
    with ThreadPoolExecutor() as pool:
        cell = pool.submit(trio.execute, code)
        try:
            until(lambda: said.extend(capsys.readouterr()) or "No progress" in "".join(said))
        finally:
            Path("go").touch()
        cell.result()
    assert "Rank 2 lost its thread 'reader' to ZeroDivisionError" in "".join(said)


def test_what_has_changed_since_the_job_that_worked_is_said(trio):
    write("sizes.py", "WIDTH = 1")
    script = write("divide.py", "import sizes\nprint(1 / sizes.WIDTH)")
    worked = trio.run(script, nodes=1, env={"TOKEN": "first-secret"})
    worked.wait(PATIENCE)
    write("sizes.py", "WIDTH = 0")
    found = failure_of(trio.run(script, args=["-v"], nodes=2, env={"TOKEN": "second-secret"}))
    assert found.evidence.startswith(
        f"Since job {worked.id}, which worked: sizes.py changed; the arguments changed; "
        "TOKEN changed in `env`; it has 2 ranks, not 1.\n"
    )
    assert (found.certainty, "secret" in str(found)) == ("certain", False)


def test_a_node_with_another_version_is_pointed_out(trio):
    for rank, (version, body) in enumerate([("2.0", "def load(): pass"), ("1.4", "")]):
        Path(f"env{rank}").mkdir()
        write(f"env{rank}/site-packages/corpora.py", f"__version__ = {version!r}\n{body}")
    script = """
        import os, sys, torch.distributed as dist
        sys.path.append(os.path.abspath(f"env{os.environ['RANK']}/site-packages"))
        import corpora
        dist.init_process_group("gloo")
        dist.barrier()
        corpora.load()
        dist.barrier()
    """
    found = failure_of(trio.run(write("train.py", script), nodes=2))
    assert found.rank == 1
    assert re.search(r"node-\d has corpora 1.4, where node-\d has corpora 2.0", found.summary)


def test_a_variable_of_the_shell_is_not_taken_to_be_on_the_nodes(trio):
    found = failure_of(trio.run(write("train.py", "import os\nos.environ['DATA_DIR']"), nodes=1))
    assert "needs the variable 'DATA_DIR'" in found.summary
    assert "env=" in found.advice


def test_a_function_that_prints_its_error_and_gives_up_has_not_succeeded(trio):
    def train():
        import torch

        torch.distributed.init_process_group("gloo")
        try:
            for step in range(6):
                torch.distributed.all_reduce(torch.ones(1) * [1, 2, 3][step])
        except Exception as error:
            print(error)

    assert "caught IndexError" in failure_of(trio.run(train)).summary


def test_a_rank_blocked_in_c_with_the_interpreters_lock_shows_its_stack(trio):
    job = run_with(trio, "print('in'); ctypes.PyDLL(None).system(b'sleep 600')")
    job.wait_for(log="^in$", timeout=PATIENCE)
    until(lambda: any(g.ranks == [1] and g.frames[-1].line == 8 for g in job.stacks().groups))


def test_a_hang_timeout_restarts_the_job_and_the_cause_stays_known(trio):
    job = run_with(trio, "time.sleep(600)", hang_timeout=8)
    job.wait(PATIENCE)
    assert (job.attempt, job.why().kind, job.why().rank) == (2, "hang", 1)


def test_a_straggler_is_the_rank_that_waits_least(trio):
    def train():
        import time

        import torch

        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        loop = cs.elastic.Loop(model, torch.optim.SGD(model.parameters(), lr=0.01))

        class Data(list):
            def __getitem__(self, _):
                time.sleep(0.1 * (loop.rank == 2))
                return torch.randn(2)

        for step in loop.batches(Data(range(6000)), batch_size=6):
            with step:
                loop.model(step.batch).sum().backward()
                step.update()
                step.report(loss=float("nan") if step.index == 3 else 1)

    job = trio.run(train)
    found = until(job.why, PATIENCE)
    assert (found.kind, found.rank) == ("straggler", 2)
    assert "loading its data" in found.summary
    ranks = trio.ranks()
    assert ranks.wait_seconds.idxmin() == ranks.data_seconds.idxmax() == 2
    assert "loss of nan at step 3" in messages(trio, "not_finite", job)[0]


@pytest.mark.parametrize("fault", ["nan", "caught"])
def test_an_elastic_loop_that_goes_wrong_without_a_crash_is_explained(trio, fault):
    script = """
        import sys, torch, clustersession as cs
        model = torch.nn.Linear(2, 1)
        loop = cs.elastic.Loop(model, torch.optim.SGD(model.parameters(), lr=0.01))
        faults = {"nan": float("nan")}
        try:
            for step in loop.batches(torch.ones(60, 2), batch_size=6):
                with step:
                    factor = faults[sys.argv[1]] if (step.rank, step.index) == (2, 4) else 1
                    (loop.model(step.batch).mean() * factor).backward()
                    step.update()
        except Exception:
            pass
    """
    job = trio.run(write("train.py", script), args=[fault])
    until(lambda: job.state in ("succeeded", "failed"), PATIENCE)
    state, words = {
        "nan": ("succeeded", "a loss of nan, at step 4."),
        "caught": ("failed", "caught KeyError: 'caught' at train.py:9, and gave up."),
    }[fault]
    assert (job.state, job.why().rank) == (state, 2)
    assert words in job.why().summary


def test_a_noisy_healthy_run_has_no_diagnosis_and_its_flood_is_one_line(light):
    def grumble():
        for number in range(2000):
            print(f"try {number}: Connection reset by peer, CUDA out of memory", file=sys.stderr)

    job = light.run(grumble)
    job.wait(PATIENCE)
    assert job.why() is None
    assert len(job.logs()) == len(verb("logs", "--all", "-s", light.name).splitlines()) == 6000
    [line] = verb("logs", "-s", light.name).splitlines()
    assert line.endswith("[6000 such lines]")


def test_an_ended_sessions_report_has_the_cause_and_no_secret(light):
    script = "echo using $LOGIN '<script>'; exec sleep 600"
    job = light.run(["sh", "-c", script], env={"LOGIN": "not-for-admins"}, max_restarts=0)
    until(lambda: len(job.logs()) == 3 and len(light.metrics()) >= 6)
    os.kill(int(ranks_when(light, 3).pid[2]), signal.SIGKILL)
    failure_of(job)
    light.stop()
    assert "Rank 2 on node-2 died of SIGKILL." in verb("why", "-s", light.name)
    verb("report", "-s", light.name, "-o", "report.html")
    page = Path("report.html").read_text()
    for part in ("died of SIGKILL", "<polyline", "Job 1 failed", "torch", "using [hidden]"):
        assert part in page
    for part in ("not-for-admins", "<script", "http"):
        assert part not in page
