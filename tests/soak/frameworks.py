"""`make soak`: more set-ups of Trainer and Lightning, and seeded faults. SEEDS is how many."""

import os
import random

import pytest

from tests import frameworks
from tests.frameworks import KILL, PATIENCE, assert_same, launch, result_of, train
from tests.integration.conftest import _in_a_fresh_folder, home  # noqa: F401
from tests.integration.helpers import messages
from tests.isolation import until

KILL_AND_JOIN = [("step", 2, 0, KILL), ("step", 6, 0, "admit")]
SHORT = {"max_steps": 10}
EPOCHS = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "accuracy", "save_total_limit": 1}
PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}
FULL = {"save_distributed_checkpoint": False}
RECOMPUTING = {"activation_checkpointing": True, "state_dict_type": "SHARDED_STATE_DICT"}


def under_fsdp(args=None, **options):
    return {"shards_on_cpus": True, "args": {**SHORT, "fsdp": True, **(args or {})}, **options}


SET_UPS = {
    "FSDP, SFT and peft": ("trainer", under_fsdp(trainer="SFT", data="table", peft=True)),
    "FSDP, a stream and recomputing": (
        "trainer",
        under_fsdp(
            {"fsdp_config": RECOMPUTING, "save_strategy": "steps", "save_steps": 4}, data="stream"
        ),
    ),
    "FSDP and loading on rank 0": (
        "trainer",
        under_fsdp({"fsdp_config": {"cpu_ram_efficient_loading": True}}),
    ),
    "FSDP after an evaluation": ("trainer", under_fsdp(evaluates_first=True)),
    "Lightning's FSDP with a gathered root": (
        "lightning",
        {
            **dict.fromkeys(["fsdp", "stays_gathered", "defers_sums", "head_only"], 1),
            "args": {"max_epochs": 3, "gradient_clip_val": 0.05},
        },
    ),
    "fsdp=True on CPUs": ("trainer", {"args": {**SHORT, "fsdp": True}}),
    "Lightning's FSDP, a stream and SGD": (
        "lightning",
        {
            "fsdp": 1,
            "data": "stream",
            "stateless": True,
            "strategy": FULL,
            "args": {"max_epochs": 3},
        },
    ),
    "two fits under FSDP": ("lightning", {"fsdp": 1, "twice": True, "args": {"max_epochs": 1}}),
    "stream": ("trainer", {"data": "stream", "args": {"max_steps": 12}}),
    "datasets' stream": ("trainer", {"data": "sharded", "args": SHORT}),
    "stream of each rank": (
        "trainer",
        {"data": "stream", "args": {**SHORT, "accelerator_config": {"dispatch_batches": False}}},
    ),
    "own loss": ("trainer", {"trainer": "Annealing", "args": SHORT}),
    "SFT and peft": ("trainer", {"trainer": "SFT", "data": "table", "peft": True, "args": SHORT}),
    "early stopping": (
        "trainer",
        {"patience": 2, "args": {**EPOCHS, **BEST, "num_train_epochs": 9}},
    ),
    "grouped by length": (
        "trainer",
        {"args": {**SHORT, **PLATEAU, "train_sampling_strategy": "group_by_length"}},
    ),
    "Lightning's stream": ("lightning", {"data": "stream", "args": {"max_epochs": 4}}),
    "weighted sampler": ("lightning", {"data": "weighted", "args": {"max_epochs": 4}}),
    "two fits": ("lightning", {"twice": True, "args": {"max_epochs": 1}}),
}
PLACES = {
    "trainer": ("step", "forward", "after step", "logging", "evaluating"),
    "lightning": ("step", "after step", "evaluating", "saving"),
}


@pytest.fixture(scope="module")
def _shared_session(home):  # noqa: F811
    modules = [*frameworks.MODULES.values(), "peft", "trl.trainer.sft_trainer"]
    with frameworks.start(" ".join(modules)) as session:
        yield session


@pytest.fixture
def session(_shared_session):
    _shared_session.scale(3, timeout=PATIENCE)
    yield _shared_session
    for job in _shared_session.jobs():
        job.cancel(timeout=PATIENCE)


@pytest.mark.parametrize("name", SET_UPS)
def test_a_disturbed_run_ends_as_under_torchrun(session, name):
    framework, options = SET_UPS[name]
    faults = (
        [("step", 4, 0, KILL), ("step", 8, 0, "admit")] if "twice" in options else KILL_AND_JOIN
    )
    result = train(session, framework, options, faults)
    assert not messages(session, "warning", session.jobs()[-1])
    # SFTTrainer's own averages count the samples that pad the last round of an evaluation.
    unlike = (*frameworks.OF_EACH_RANK, "eval_mean_token_accuracy", "eval_entropy")
    expected = train(session, framework, options, elastic=False)
    if "shards_on_cpus" in options:  # the script's own file has the rows of redone steps twice
        result["rows"] = expected["rows"] = None
    assert_same(result, expected, unlike=unlike)


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("trainer", {"args": {**SHORT, "bf16": True}}),
        ("lightning", {"float32": True, "args": {**SHORT, "precision": "bf16-mixed"}}),
    ],
)
def test_mixed_precision(session, framework, options):
    result = train(session, framework, options, KILL_AND_JOIN)
    expected = train(session, framework, options, elastic=False)
    assert_same(
        {**result, "logs": [], "callback": ()}, {**expected, "logs": [], "callback": ()}, 5e-3
    )


@pytest.mark.parametrize(
    ("framework", "args", "pattern"),
    [
        ("trainer", {"save_strategy": "steps", "save_steps": 3}, "checkpoints/checkpoint-3"),
        ("lightning", {}, "**/last.ckpt"),
    ],
)
@pytest.mark.parametrize("is_sharded", [False, True])
def test_resuming_from_the_frameworks_own_checkpoint(session, framework, args, pattern, is_sharded):
    sharding = {"fsdp": 1, "shards_on_cpus": True} if is_sharded else {}
    asked = {"fsdp": True} if is_sharded and framework == "trainer" else {}
    job, out = launch(session, framework, {**sharding, "args": {**args, **asked, "max_steps": 3}})
    job.wait(PATIENCE)
    options = {
        **sharding,
        "args": {**asked, "max_steps": 12},
        "resume": str(next(out.glob(pattern))),
    }
    result = train(session, framework, options, [("step", 5, 0, KILL), ("step", 8, 0, "admit")])
    expected = train(session, framework, options, elastic=False)
    if is_sharded:
        result["rows"] = expected["rows"] = None
    assert_same(result, expected)


def test_lightning_goes_on_when_every_rank_is_lost(session):
    options = {"random": True, "args": {"max_epochs": 4}}
    result = train(session, "lightning", options, [("step", 8, 0, "everyone")])
    assert messages(session, "resumed", session.jobs()[-1])
    assert_same(result, train(session, "lightning", options))


def test_a_validation_between_two_batches_of_one_update(session):
    """Under torchrun each rank would validate with BatchNorm statistics of its own."""
    options = {"plateau": True, "workers": 1, "args": {"max_steps": 10, "val_check_interval": 3}}
    result = train(
        session, "lightning", options, [("evaluating", 1, 0, KILL), ("step", 6, 0, "admit")]
    )
    assert_same(result, train(session, "lightning", options))


@pytest.mark.parametrize(
    "fault", [("first snapshot", 0, 1, KILL), ("step", 8, 0, "everyone")], ids=str
)
def test_lightning_under_fsdp_goes_on_when_shards_are_lost(session, fault):
    options = {"fsdp": 1, "random": True, "args": {"max_epochs": 4}}
    result, expected = (
        train(session, "lightning", options, [fault]),
        train(session, "lightning", options),
    )
    # A script that starts over logs into a new version's folder.
    unnamed = {"best": None, "files": None}
    assert_same({**result, **unnamed}, {**expected, **unnamed})


def test_lightning_under_hsdp(session):
    session.scale(4, timeout=PATIENCE)
    options = {"fsdp": 2, "args": {"max_epochs": 4, "num_nodes": 4}}
    result = train(session, "lightning", options, KILL_AND_JOIN)
    assert not messages(session, "warning", session.jobs()[-1])
    assert_same(result, train(session, "lightning", options, elastic=False))


def test_lightning_under_fsdp_grows_from_one_rank(session):
    session.scale(1, timeout=PATIENCE)
    options = {"fsdp": 1, "args": {"max_epochs": 2, "num_nodes": 1}}
    expected = train(session, "lightning", options, elastic=False)
    job, out = launch(session, "lightning", {**options, "faults": [("step", 2, 0, "admit")]})
    until((out / "struck-0").exists, PATIENCE)
    session.scale(2, timeout=PATIENCE)
    assert_same(result_of(job, out), expected)
    assert all(len(list(folder.glob("*.distcp"))) == 2 for folder in out.glob("**/epoch*.ckpt"))


def test_a_sharded_model_that_saves_only_some_weights_runs_as_it_is(session):
    job, _ = launch(session, "lightning", {"fsdp": 1, "saves_part": True})
    [warning] = until(lambda: messages(session, "warning", job), PATIENCE)
    assert "`net.0.bias` is left out of the model's state_dict" in warning


def test_a_script_that_asks_for_fsdp1_says_what_a_kill_would_cost(session):
    job, _ = launch(
        session, "trainer", under_fsdp({"fsdp_config": {"version": 1, "sync_module_states": False}})
    )
    [warning] = until(lambda: messages(session, "warning", job), PATIENCE)
    assert "FSDP1, whose flat shards cannot be split anew. A kill or a rescale restarts" in warning


def test_a_step_with_collectives_of_its_own_survives_and_warns(session):
    options = {"trainer": "Gathering", "args": {**SHORT, "eval_strategy": "no"}}
    result = train(session, "trainer", options, KILL_AND_JOIN)
    [warning] = messages(session, "warning", session.jobs()[-1])
    assert "collectives of its own" in warning
    assert_same(result, train(session, "trainer", options, elastic=False))


@pytest.mark.parametrize("framework", PLACES)
@pytest.mark.parametrize("first", [1, 2])
def test_growing_and_shrinking(session, framework, first):
    args = {"max_steps": 16, **({"num_nodes": first} if framework == "lightning" else {})}
    options = {"args": args, "is_open": True}
    expected = train(session, framework, options, nodes=first, elastic=False)
    session.scale(first, timeout=PATIENCE)
    faults = [("step", 3, 0, "await"), ("step", 7, 0, KILL), ("step", 11, 0, "await")]
    job, out = launch(session, framework, {**options, "faults": faults})
    job.wait_for(step=2, timeout=PATIENCE)
    session.scale(first + 1, timeout=PATIENCE)
    job.wait_for(step=10, timeout=PATIENCE)
    session.scale(1, timeout=PATIENCE)
    assert_same(result_of(job, out), expected)
    assert job.history().world_size.max() == first + 1


@pytest.mark.parametrize("framework", PLACES)
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "1"))))
def test_seeded_kills_and_freezes(session, framework, seed):
    draw, faults = random.Random(seed), []
    for step in (1, 8):
        what = draw.choice([KILL, "SIGSTOP"]) if faults else "SIGSTOP"
        faults.append((draw.choice(PLACES[framework]), step, draw.randrange(3), what))
        faults.append(("step", step + 5, 0, "admit"))
    options = {"random": True, "args": {"max_steps": 18}}
    result = train(session, framework, options, faults, hang_timeout=8)
    assert_same(result, train(session, framework, options))
