"""Unchanged Trainer and Lightning scripts. tests/soak/frameworks.py has more of their set-ups."""

import io
import json
import textwrap
from pathlib import Path

import pytest

from tests import frameworks
from tests.frameworks import KILL, PATIENCE, assert_same, launch, result_of, train
from tests.integration.helpers import messages, printed, write

SAVING = {"save_strategy": "steps", "save_steps": 4, "load_best_model_at_end": True}


@pytest.fixture(scope="module")
def _shared_session(home):
    with frameworks.start(" ".join(frameworks.MODULES.values())) as session:
        yield session


@pytest.fixture
def session(_shared_session):
    yield _shared_session
    for job in _shared_session.jobs():
        job.cancel(timeout=PATIENCE)


def test_trainer_ends_as_under_torchrun_whichever_rank_is_killed_and_wherever(session):
    options = {"args": {**SAVING, "num_train_epochs": 3}}
    faults = [
        ("forward", 2, 1, KILL),
        ("step", 5, 0, "admit"),
        ("evaluating", 8, 0, KILL),
        ("saving", 8, 0, KILL),
        ("step", 10, 0, "admit"),
        ("logging", 13, 0, KILL),
    ]
    result = train(session, "trainer", options, faults)
    history = session.jobs()[-1].history()
    assert_same(result, train(session, "trainer", options, elastic=False))
    assert {1, 2, 3} == set(history.world_size)
    logged = {row["step"]: row["loss"] for row in result["logs"] if "loss" in row}
    assert history.groupby("step").loss.last().to_dict() == pytest.approx(logged)
    assert set(history.dropna(subset="eval_accuracy").step) == {4, 8, 12, 15}


@pytest.mark.slow
def test_trainer_with_dropout_goes_on_when_every_rank_is_lost_in_its_second_training(session):
    options = {"random": True, "twice": True, "args": {**SAVING, "max_steps": 4}}
    faults = [("step", 5, 1, KILL), ("step", 6, 0, "admit"), ("step", 10, 0, "everyone")]
    result = train(session, "trainer", options, faults)
    [resumed] = messages(session, "resumed", session.jobs()[-1])[-1:]
    assert "of 8 steps" in resumed
    expected = train(session, "trainer", options)
    # What was logged between the checkpoint and the loss is in the script's file twice.
    assert_same({**result, "rows": None}, {**expected, "rows": None})


def test_lightning_ends_as_under_torchrun_whichever_rank_is_killed_and_wherever(session):
    options = {"args": {"max_epochs": 5}}
    faults = [
        ("step", 1, 1, KILL),
        ("step", 4, 0, "admit"),
        ("evaluating", 6, 0, KILL),
        ("step", 7, 0, "admit"),
        ("saving", 9, 0, KILL),
        ("after step", 11, 0, KILL),
    ]
    result = train(session, "lightning", options, faults)
    history = session.jobs()[-1].history()
    assert_same(result, train(session, "lightning", options, elastic=False))
    assert set(history.dropna(subset=["learning_rate", "train_loss_step"]).step) == set(range(15))
    assert set(history.dropna(subset="val_loss").step) == {2, 5, 8, 11, 14}


@pytest.mark.slow
def test_the_other_lightning_package_with_dropout_and_early_stopping(session):
    options = {"package": "pytorch_lightning", "random": True, "patience": 2}
    result = train(session, "lightning", options, [("step", 4, 0, KILL)])
    assert result["steps"] == 9
    assert_same(result, train(session, "lightning", {**options, "package": "lightning.pytorch"}))


def test_trainer_under_fsdp_ends_as_under_torchrun(session):
    options = {"shards_on_cpus": True, "args": {**SAVING, "fsdp": True, "num_train_epochs": 2}}
    faults = [
        ("forward", 2, 1, KILL),
        ("step", 3, 0, "admit"),
        ("evaluating", 4, 0, KILL),
        ("saving", 8, 0, KILL),
    ]
    result = train(session, "trainer", options, faults)
    assert not messages(session, "warning", session.jobs()[-1])
    expected = train(session, "trainer", options, elastic=False)
    assert result["is_sharded"]
    # The script's own file has the rows of redone steps twice.
    assert set(result["rows"]) == set(expected["rows"])
    assert_same({**result, "rows": None}, {**expected, "rows": None})


def test_lightning_under_fsdp_ends_as_under_torchrun(session):
    options = {"fsdp": 1, "args": {"max_epochs": 3}}
    faults = [
        ("step", 1, 1, KILL),
        ("step", 2, 0, "admit"),
        ("evaluating", 3, 0, KILL),
        ("saving", 6, 0, KILL),
    ]
    result = train(session, "lightning", options, faults)
    assert not messages(session, "warning", session.jobs()[-1])
    assert_same(result, train(session, "lightning", options, elastic=False))


def test_a_script_that_keeps_its_rank_in_a_variable_still_saves_its_model(session):
    result = train(session, "trainer_extras", {}, [("step", 1, 2, KILL), ("step", 3, 0, KILL)])
    [warning] = messages(session, "warning", job := session.jobs()[-1])
    assert "has set `IS_MAIN` for that process alone" in warning
    assert "of 3 steps" in messages(session, "resumed", job)[0]
    assert_same(result, train(session, "trainer_extras", {}, elastic=False))


@pytest.mark.slow
def test_moving_averages_and_hooks_of_rank_zero_outlast_a_kill(session):
    result = train(session, "lightning_extras", {}, [("step", 3, 0, KILL)])
    assert not messages(session, "warning", session.jobs()[-1])
    assert_same(result, train(session, "lightning_extras", {}, elastic=False))


def test_lightnings_fast_dev_run_works(session):
    assert train(session, "lightning_extras", {"args": {"fast_dev_run": True}})["steps"] == 1


def test_a_trainer_can_be_paused_and_edited(session):
    options = {"pause": 0.02, "args": {"max_steps": 10**6, "eval_strategy": "no"}}
    job, _ = launch(session, "trainer", options)
    job.wait_for(step=2, timeout=PATIENCE)
    job.pause(PATIENCE)
    steps = job.eval("trainer.state.global_step")
    assert steps == [steps[0]] * 3
    job.eval("trainer.control.should_training_stop = True")
    job.resume(PATIENCE)
    job.wait(PATIENCE)
    assert job.history().step.max() <= steps[0] + 1


def test_a_set_up_that_cannot_be_carried_runs_as_an_ordinary_script_and_says_so_once(session):
    options = {"trainer": "OwnBatches", "args": {"max_steps": 3}, "faults": [("step", 1, 1, KILL)]}
    job, out = launch(session, "trainer", options)
    assert result_of(job, out)["steps"] == 3
    [warning] = messages(session, "warning", job)
    assert "since OwnBatches overrides get_batch_samples. A kill or a rescale restarts" in warning
    assert len(job.logs(grep="ordinary script")) == 1
    assert job.history().empty


@pytest.mark.parametrize("own_variable", ["", "is_main"])
def test_a_trainer_in_a_cell_survives_a_kill_and_so_do_the_variables(session, own_variable):
    out = Path(f"cell-{own_variable}").absolute()
    session.reset_cells()
    session.execute("import os; earlier = os.getpid()")
    options = {"args": {"max_steps": 8}, "out": str(out)}
    faults = [("step", 2, 0, KILL), ("step", 4, 0, "admit")]
    script = frameworks.SCRIPTS / "with_trainer.py"
    session.execute(
        f"import sys; sys.path.insert(0, {str(frameworks.SCRIPTS)!r})\n"
        f"sys.argv = ['', {json.dumps({**options, 'faults': faults})!r}]\n"
        + (f"{own_variable} = rank == 0\n" if own_variable else "")
        + script.read_text()
    )
    result = result_of(job := session.jobs()[-1], out)
    assert sum(session.execute("'earlier' in globals()")) == 2
    warnings = messages(session, "warning", job)
    assert ["has not set `is_main`" in each for each in warnings] == [True] * bool(own_variable)
    assert len(list(out.glob("struck-*"))) == len(faults)
    assert_same(result, train(session, "trainer", options, elastic=False))


def test_another_script_imports_no_framework(light):
    source = """
        import sys
        names = ("transformers", "lightning", "torch", "clustersession.integrations")
        print([name for name in sys.modules if name.startswith(names)])
    """
    job = light.run(write("plain.py", source))
    job.wait(PATIENCE)
    assert printed(job) == ["[]"] * 3


ENDLESS = """
    import torch

    class Net({base}):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def forward(self, x, labels=None):
            if os.path.exists("halt") and os.environ["RANK"] == "1":
                breakpoint()
            return {{"loss": self.layer(x).square().mean()}}

        def training_step(self, batch, index):
            return self(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    data = [{{"x": torch.ones(4), "labels": 0}}] * 4096
"""
ENDLESS_SCRIPTS = {
    "trainer": "import os\nfrom transformers import Trainer, TrainingArguments\n"
    + textwrap.dedent(ENDLESS.format(base="torch.nn.Module"))
    + "args = TrainingArguments(max_steps=10**8, use_cpu=True)\n"
    + "Trainer(Net(), args, train_dataset=data).train()",
    "lightning": "import os\nimport lightning as L\n"
    + textwrap.dedent(ENDLESS.format(base="L.LightningModule"))
    + "trainer = L.Trainer(max_epochs=10**6, strategy='ddp', num_nodes=2, devices=1)\n"
    + "trainer.fit(Net(), torch.utils.data.DataLoader(data, 8))",
}


@pytest.mark.parametrize("framework", ENDLESS_SCRIPTS)
def test_a_frameworks_training_is_profiled_and_debugged_live(
    session, framework, monkeypatch, capsys
):
    job = session.run(write("train.py", ENDLESS_SCRIPTS[framework]), nodes=2, warm=True)
    table = job.profile(steps=3, timeout=PATIENCE).table
    assert table[table.name == "aten::linear"].calls.tolist() == [3, 3]
    Path("halt").touch()
    monkeypatch.setattr("sys.stdin", io.StringIO("p x.shape\nquit\n"))
    job.debug(timeout=PATIENCE)
    assert "torch.Size([8, 4])" in capsys.readouterr().out
    job.pause(PATIENCE)
    assert job.attempt == 1
