"""A sharded model ends with the weights of plain torch, whatever happens to its ranks."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import clustersession as cs
from tests.integration.helpers import PATIENCE, messages, ranks_when, train_on
from tests.isolation import until
from tests.programs import sharded_training
from tests.programs.sharded_training import Recipe, error_of, plain, train

KILL, FREEZE = "SIGKILL", "SIGSTOP"


@pytest.fixture(scope="module")
def _session(home):
    with cs.start(cs.Local(gpus=0), nodes=4) as session:
        yield session


@pytest.fixture
def four(_session):
    _session.scale(4, timeout=PATIENCE)
    yield _session
    for job in _session.jobs():
        job.cancel(timeout=PATIENCE)


def start(session, recipe, **options):
    return session.run(train, args=[recipe], max_restarts=len(recipe.faults), warm=True, **options)


def finish(job, recipe):
    Path("stop").touch()
    results = job.wait(2 * PATIENCE)
    assert len(list(Path().glob("struck-*"))) == len(recipe.faults)
    assert error_of(results, recipe) < 1e-9
    for result in results:
        assert result["evaluations"] == list(range(5, result["steps"] + 1, 5))
    return results


def strike_and_finish(session, recipe):
    job = start(session, recipe)
    until(lambda: job.state == "failed" or len(list(Path().glob("struck-*"))) == len(recipe.faults))
    train_on(job, 2)
    return job, finish(job, recipe)


def test_a_rank_can_be_lost_anywhere_and_no_checkpoint_is_needed(four):
    faults = [
        ("forward", 2, 0, KILL),
        ("backward", 4, 2, FREEZE),
        ("update", 7, 1, KILL),
        ("every", 10, 0, KILL),
        ("refresh", 13, 1, KILL),
    ]
    job, results = strike_and_finish(four, Recipe(None, faults, meta=True, mixed=True))
    assert messages(four, "resumed", job) == messages(four, "rank_stuck", job) == []
    assert {(4,), (3,)} <= set.union(*(result["meshes"] for result in results))


@pytest.mark.slow
def test_survivors_redo_the_steps_since_the_copy_in_their_own_processes(four):
    recipe = Recipe(12, [("backward", 8, 1, KILL)], rare_refreshes=True, by_columns=True)
    recipe.options = {"checkpoint": "saved"}  # the session's early one would refresh the copies
    job = start(four, recipe)
    results = finish(job, recipe)
    assert [result["redone"] for result in results[:3]] == [8] * 3
    assert messages(four, "resumed", job) == []


@pytest.mark.slow
def test_a_rollback_and_a_new_rank_keep_to_the_samples_and_the_state(four):
    def result(*faults):
        program = sharded_training.train_on_a_sampler
        return four.run(program, args=[faults], nodes=(1, 3), warm=True).wait(PATIENCE)

    [(_, expected), *_] = result()
    assert result(("forward", 2, 1, KILL)) == [(8, pytest.approx(expected, abs=1e-12))] * 3


def test_under_hsdp_the_other_replica_has_the_shard(four):
    recipe = Recipe(12, [("backward", 8, 1, KILL)], replicas=2, meta=True, rare_refreshes=True)
    results = finish(start(four, recipe), recipe)
    assert {result["redone"] for result in results} == {0}
    assert (2, 2) in results[0]["meshes"]


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_aborted_nccl_collectives_stay_out_of_the_weights(four, replicas):
    faults = [("kernel", 2, 0, KILL), ("every", 5, 1, KILL), ("kernel", 8, 2, FREEZE)]
    job, _ = strike_and_finish(four, Recipe(None, faults, replicas, simulated_nccl=True))
    assert messages(four, "resumed", job) == messages(four, "rank_stuck", job) == []


@pytest.mark.slow
def test_two_lost_neighbours_take_the_job_back_to_its_checkpoint(four):
    faults = [("update", 6, rank, KILL) for rank in (1, 2)]
    recipe = Recipe(12, faults, options={"checkpoint": "saved", "checkpoint_every": 2})
    job = start(four, recipe)
    results = finish(job, recipe)
    assert "More was lost than the copies" in messages(four, "warning", job)[0]
    assert len(messages(four, "resumed", job)) == 1
    assert results[0]["first"] == 0


def test_checkpoints_move_between_sizes_and_strategies_and_open_with_plain_torch(four):
    options = {"checkpoint": "saved", "resume": "always"}
    for steps, nodes, sharded in [(6, 2, False), (12, 4, True), (18, 3, True), (24, 1, False)]:
        recipe = Recipe(steps, sharded=sharded, meta=sharded, options=options)
        assert finish(start(four, recipe, nodes=nodes), recipe)[0]["first"] == steps - 6

    [folder] = Path("saved").glob("*-step-00000018.dcp")
    _, model, optimizer, _ = sharded_training.build("cpu")
    content = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(content, checkpoint_id=folder, no_dist=True)
    set_state_dict(
        model, optimizer, model_state_dict=content["model"], optim_state_dict=content["optimizer"]
    )
    torch.testing.assert_close(model.state_dict(), plain(18)[0], atol=1e-9, rtol=0)
    assert optimizer.state[model.head.weight]["step"] == 18


@pytest.mark.slow
def test_a_damaged_or_incomplete_checkpoint_is_passed_over(four):
    options = {"checkpoint": "saved", "checkpoint_every": 2, "resume": "always"}
    finish(start(four, recipe := Recipe(6, options=options), nodes=2), recipe)
    _, middle, last = sorted(Path("saved").iterdir())
    (last / "__1_0.distcp").unlink()
    data = bytearray((middle / "__1_0.distcp").read_bytes())
    data[100::200] = bytes(len(data[100::200]))
    (middle / "__1_0.distcp").write_bytes(data)
    assert finish(start(four, recipe, nodes=3), recipe)[0]["first"] == 2


@pytest.mark.slow
def test_pauses_edits_and_planned_changes_of_size_redo_nothing(four):
    job = start(four, recipe := Recipe(None, rare_refreshes=True))
    train_on(job, 2)
    job.pause()
    job.eval("loop.state['note'] = rank + 1")
    assert job.eval("loop.state['note']") == [1] * 4
    job.resume()
    four.scale(1, timeout=PATIENCE)
    ranks_when(four, 1)
    train_on(job, 2)
    four.scale(2, timeout=PATIENCE)
    ranks_when(four, 2)
    train_on(job, 2)
    results = finish(job, recipe)
    assert results[0]["meshes"] >= {(4,), (1,), (2,)}
    assert (results[0]["first"], results[0]["redone"]) == (0, 0)


def test_survivors_that_lack_the_memory_wait_for_another_node(four):
    four.scale(3, timeout=PATIENCE)
    job = start(four, recipe := Recipe(None, fewest_ranks=3))
    train_on(job, 2)
    four.kill(ranks_when(four, 3).node[1])
    [message] = until(lambda: messages(four, "memory_short", job))
    assert "waits for another node. The model does not fit 2 ranks" in message
    four.scale(3, timeout=PATIENCE)
    ranks_when(four, 3, attempt=3)
    train_on(job, 2)
    results = finish(job, recipe)
    assert results[0]["meshes"] == {(3,)}
    assert messages(four, "resumed", job) == []


def test_later_cells_run_save_and_train_a_sharded_model(four):
    four.scale(3, timeout=PATIENCE)
    root = str(Path(__file__).parents[2])
    four.execute(f"import sys; sys.path.append({root!r})")
    four.execute("from tests.programs.sharded_scripts import *")
    four.execute("model, reference = build(), build(); loop = loop_for(model)")
    four.execute("plain = torch.optim.Adam(reference.parameters(), eps=1e-2)")
    for _ in range(2):
        four.execute("train(loop)")
        four.execute("assert_saves(loop, train_plainly(reference, plain))")
    errors = four.execute("float((model(DATA) - reference(DATA)).abs().max())")
    assert max(errors) < 1e-12
    four.reset_cells()
