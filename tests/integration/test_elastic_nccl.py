"""Recovery under a process group that fails the way NCCL does. `make test-gpu` has the real one."""

from pathlib import Path

import pytest

from tests.integration.helpers import PATIENCE, messages
from tests.programs.nccl_training import PLACES, Fault, error_of, seeded_faults, train

KILL, FREEZE = "SIGKILL", "SIGSTOP"


def run(session, faults, **options):
    job = session.run(train, args=[faults, *options.values()], max_restarts=1000)
    results = job.wait(2 * PATIENCE)
    assert len(list(Path().glob("struck-*"))) == len(faults)
    return job, results


def assert_undisturbed(session, job, results):
    assert max(map(error_of, results)) < 1e-9
    assert [result["means"] for result in results] == [{1.0}] * 3
    assert messages(session, "rank_stuck", job) == []


@pytest.mark.parametrize("seed", range(4))
def test_fifty_kills_and_freezes_leave_the_reference_weights(trio, seed):
    faults = seeded_faults(seed, 50, [*PLACES, "kernel", "kernel"])
    assert_undisturbed(trio, *run(trio, faults, simulated=True, vote=True, seed=seed))


def test_without_the_vote_a_survivor_commits_partial_sums(trio):
    _, results = run(trio, seeded_faults(0, 12, ["backward"]), simulated=True, vote=False)
    assert max(map(error_of, results)) > 1e-6


def test_without_the_vote_an_every_function_keeps_a_partial_sum(trio):
    _, results = run(trio, seeded_faults(0, 12, ["updated"]), simulated=True, vote=False)
    assert results[0]["means"] != {1.0}


@pytest.mark.parametrize("signal", [KILL, FREEZE])
def test_a_rank_can_be_lost_while_the_others_regroup(trio, signal):
    faults = []
    for place, rank in [("creation", 1), ("transfer", 0), ("transfer", 2), ("first forward", 2)]:
        faults += [Fault("forward", 3 * len(faults) + 3, 2, KILL), Fault(place, 0, rank, signal)]
    assert_undisturbed(trio, *run(trio, faults))
