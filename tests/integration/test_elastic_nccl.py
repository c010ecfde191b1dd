"""Recovery under a process group that fails the way NCCL does. `make test-gpu` has the real one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import clustersession as cs
from clustersession.elastic import nccl
from tests.integration.helpers import PATIENCE, messages, printed
from tests.programs import between_steps
from tests.programs.nccl_training import PLACES, Fault, error_of, seeded_faults, train

KILL, FREEZE = "SIGKILL", "SIGSTOP"
WRAP = """
import os, time, torch, torch.distributed as dist
ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, False), init_sync=False)
ddp.module.weight.data.fill_(1)
sgd = torch.optim.SGD(ddp.parameters(), lr=0.1)
os.getpid()
"""
# Rank 1 raises once the others are in the collective. The abort lets them go on to the update.
FAIL_IN_STEP = """
group = {group}
ddp.module.weight.grad = torch.ones(1, 1)
if rank != 1:
    work = dist.all_reduce(ddp.module.weight.grad, group=group, async_op=True)
    open(f"queued-{{rank}}-{{group is None}}", "w").close()
    work.wait()
    sgd.step()
while not all(os.path.exists(f"queued-{{peer}}-{{group is None}}") for peer in (0, 2)):
    time.sleep(0.01)
1 / 0
"""


def run(session, faults, vote=True, seed=0, delays=None):
    job = session.run(train, args=[faults, True, vote, seed, delays], max_restarts=1000, warm=True)
    results = job.wait(2 * PATIENCE)
    assert len(list(Path().glob("struck-*"))) == len(faults)
    return job, results


def assert_undisturbed(session, job, results):
    assert max(map(error_of, results)) < 1e-9
    assert [result["means"] for result in results] == [{1.0}] * 3
    assert messages(session, "rank_stuck", job) == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_fifty_kills_and_freezes_leave_the_reference_weights(trio, seed):
    faults = seeded_faults(seed, 50, [*PLACES, "kernel", "kernel"])
    assert_undisturbed(trio, *run(trio, faults, seed=seed))


def lose_the_first_of_the_ring(session, place, vote):
    """Rank 1 aborts long before rank 2, which finishes the collective on its partial sums."""
    return run(session, [Fault(place, 2, 0, KILL)] * 2, vote, delays=[0, 0.4, 1.2])[1]


@pytest.mark.parametrize("vote", [False, True])
def test_only_the_vote_keeps_partial_sums_out_of_the_weights(trio, vote):
    error = max(map(error_of, lose_the_first_of_the_ring(trio, "backward", vote)))
    assert error < 1e-9 if vote else error > 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("vote", [False, True])
def test_only_the_vote_keeps_partial_sums_from_an_every_function(trio, vote):
    results = lose_the_first_of_the_ring(trio, "every", vote)
    assert all(result["means"] == {1.0} for result in results) == vote


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["subgroup", "receive"])
@pytest.mark.parametrize("notice", [False, True])
def test_only_the_notice_keeps_partial_results_from_code_between_steps(trio, operation, notice):
    job = trio.run(between_steps.lose_a_rank_in, args=[operation, notice], warm=True)
    job.wait(PATIENCE)
    assert job.attempt > 1
    assert (set(Path("seen").read_text().split()) == {"3.0"}) == notice


def test_torchs_own_operations_are_checked_once_and_only_outside_a_step(trio):
    [counts, _] = trio.run(between_steps.count_checks, nodes=2, warm=True).wait(PATIENCE)
    alone = ("subgroup", "receive", "batch", "functional", "functional wait", "dtensor")
    expected = {"default": ["vote"], **{name: ["alone"] for name in alone}}
    assert counts == {"outside": expected, "inside": {name: [] for name in expected}}


@pytest.mark.slow
@pytest.mark.parametrize("signal", [KILL, FREEZE])
def test_a_rank_can_be_lost_while_the_others_regroup(trio, signal):
    faults = []
    for place, rank in [("creation", 1), ("transfer", 0), ("transfer", 2), ("first forward", 2)]:
        faults += [Fault("forward", 3 * len(faults) + 3, 2, KILL), Fault(place, 0, rank, signal)]
    assert_undisturbed(trio, *run(trio, faults))


def test_an_edit_reaches_every_rank_over_nccl(trio):
    job = trio.run(train, args=[[Fault("forward", 10**9, 0, KILL)]])
    job.wait_for(step=2, timeout=PATIENCE)
    job.pause()
    job.eval("model[0].bias.data.fill_(rank + 1)")
    assert job.eval("model[0].bias[0].item()") == [1, 1, 1]


def test_a_cells_optimizer_does_not_step_on_an_aborted_collective(trio):
    root = str(Path(__file__).parents[2])
    trio.execute(f"import sys; sys.path.append({root!r})")
    trio.execute("from tests.programs import simulated_nccl; simulated_nccl.install()")
    with pytest.raises(cs.CellFailed):
        trio.execute("1 / 0")  # the next group is a simulated one
    pids = trio.execute(WRAP)
    before = trio.execute("ddp.module.weight.tolist()")
    for group in ("None", "dist.new_group()"):
        with pytest.raises(cs.CellFailed, match="ZeroDivisionError"):
            trio.execute(FAIL_IN_STEP.format(group=group))
        assert trio.execute("ddp.module.weight.tolist()") == before
    after = trio.execute(
        "ddp(torch.ones(1) * rank).backward(); sgd.step(); ddp.module.weight.item()"
    )
    assert after == [after[0]] * 3
    assert trio.execute("os.getpid()") == pids
    trio.reset_cells()


def test_ranks_get_nccls_settings_unless_the_user_has_set_them(trio):
    def settings():
        import torch

        model = torch.nn.Linear(1, 1)
        loop = cs.elastic.Loop(model, torch.optim.SGD(model.parameters()))
        list(loop.steps(0))
        return dict(os.environ)

    ours = {**nccl.SETTINGS, "NCCL_SOCKET_IFNAME": "=lo", "TORCH_FR_BUFFER_SIZE": "2000"}
    assert trio.run(settings, nodes=1).wait(PATIENCE)[0].items() >= ours.items()
    assert trio.execute("import os; dict(os.environ)")[0].items() >= ours.items()
    own = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "NCCL_SOCKET_IFNAME": "^eth"}
    assert trio.run(settings, nodes=1, env=own).wait(PATIENCE)[0].items() >= own.items()


def test_ranks_may_lock_as_much_memory_as_the_hard_limit_allows():
    with cs.start(cs.Local(gpus=0), warm=False, setup="ulimit -Sl 16") as session:
        job = session.run(["sh", "-c", "ulimit -Sl; ulimit -Hl"])
        job.wait(PATIENCE)
        soft, hard = printed(job)
    assert soft == hard != "16"


def test_the_gpu_checks_say_why_they_are_skipped():
    command, env = [sys.executable, "-m", "tests.gpu"], {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    said = subprocess.check_output(command, env=env, cwd=Path(__file__).parents[2], text=True)
    assert said.startswith("Skipped the GPU checks: torch ")
