"""The step under which a SummaryWriter's scalar is reported."""

import json
from dataclasses import replace

import pytest

import clustersession as cs
from clustersession.elastic import supervision
from clustersession.integrations import tensorboard
from clustersession.protocol import rank
from clustersession.rank import reporting


class Writer:
    log_dir = "runs"

    def add_scalar(self, tag, value, step):
        tensorboard._add_scalar(lambda *_: None, self, tag, value, step)


@pytest.fixture
def steps(tmp_path, monkeypatch):
    (reports := tmp_path / rank.REPORTS).touch()
    monkeypatch.setenv(rank.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setenv("CLUSTERSESSION_ATTEMPT", "1")
    monkeypatch.setenv("CLUSTERSESSION_JOB", "1")
    monkeypatch.setattr(supervision, "_current", [])
    yield lambda: [json.loads(line)["step"] for line in reports.read_text().splitlines()]
    reporting.close_reporter()


def test_a_script_that_has_only_imported_the_loop_keeps_its_steps(steps):
    for step in (0, 10, 20):
        Writer().add_scalar("loss", 1.0, step)
    assert steps() == [0, 10, 20]


def test_a_report_without_a_step_goes_by_the_scripts_last_report(steps):
    cs.report(500, loss=1.0)
    Writer().add_scalar("accuracy", 0.5, 3)
    cs.report(accuracy=0.5)
    assert steps() == [500, 3, 500]


def test_a_resumed_loop_keeps_its_first_step_and_a_count_of_samples_does_not_run_ahead(steps):
    supervisor = supervision.Supervisor()
    supervisor.status = replace(supervisor.status, attempt=1, resumed=100)
    supervision.set_supervisor(supervisor)
    for step in (100, 6400):
        Writer().add_scalar("loss", 1.0, step)
    assert steps() == [100, 100]
