"""Failures, as real processes. The cases of failures.json are synthetic and model-labelled."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import clustersession as cs
from tests.integration.helpers import PATIENCE, messages, ranks_when, write
from tests.isolation import until

CASES = json.loads((Path(__file__).parents[1] / "failures.json").read_text())
ACTOR = """
    import json, os, signal, sys, time
    part = json.loads(sys.argv[1])[int(os.environ["RANK"])]
    open(f"ready-{part['rank']}", "w").close()
    while sum(name.startswith("ready-") for name in os.listdir()) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.005)
    time.sleep(part["delay"])
    print(end=part["stderr"], file=sys.stderr, flush=True)
    if part["exit"] < -signal.SIGKILL or -signal.SIGKILL < part["exit"] < 0:
        signal.signal(-part["exit"], signal.SIG_DFL)
    os.kill(os.getpid(), -part["exit"]) if part["exit"] < 0 else os._exit(part["exit"])
"""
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


@pytest.fixture(scope="module")
def stage(home):
    with cs.start(cs.Local(gpus=0), nodes=4, warm=False, name="stage") as session:
        yield session


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_a_replayed_failure_has_its_label(stage, case):
    parts = case["ranks"]
    script = write("actor.py", ACTOR)
    job = stage.run(script, args=[json.dumps(parts)], nodes=len(parts), max_restarts=0)
    found = failure_of(job)
    assert (found.kind, found.rank) == (case["kind"], case["first_rank"])


@pytest.mark.parametrize(
    ("fault", "kind", "evidence"),
    [
        ("{}['caption']", "exception", "KeyError: 'caption'"),
        ("ctypes.string_at(0)", "segfault", 'train.py", line 8'),
        ("torch.save(torch.ones(10**5), '/dev/full')", "disk_full", "line 8"),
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


def test_a_syntax_error_is_an_exception(stage):
    found = failure_of(stage.run(write("typo.py", "def oops(:"), nodes=1))
    assert (found.kind, "raised SyntaxError" in found.summary) == ("exception", True)


def test_unused_parameters_are_a_bug_that_is_not_retried(trio):
    def train():
        import torch

        torch.distributed.init_process_group("gloo")
        bare = torch.nn.Linear(1, 1)
        bare.spare = torch.nn.Parameter(torch.ones(1))
        model = torch.nn.parallel.DistributedDataParallel(bare)
        for _ in range(2):
            model(torch.ones(1)).backward()

    job = trio.run(train)
    assert (failure_of(job).kind, job.attempt) == ("unused_parameters", 1)


def test_full_shared_memory(light):
    if subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("needs the right to mount")
    code = "import torch; torch.ones(10**7).share_memory_()"
    shell = f'mount -t tmpfs -o size=1m none /dev/shm && exec {sys.executable} -c "{code}"'
    job = light.run(["unshare", "--mount", "sh", "-c", shell], nodes=1, max_restarts=0)
    assert failure_of(job).kind == "shm_full"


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


def test_an_exception_behind_a_barrier_is_shown(trio):
    fault = "exec('try: 1 / 0\\nfinally: dist.barrier()')"
    found = failure_of(run_with(trio, fault, hang_timeout=8, max_restarts=0))
    assert (found.rank, "handles ZeroDivisionError" in found.summary) == (1, True)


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
