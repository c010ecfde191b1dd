from dataclasses import replace
from pathlib import Path

import pytest

from clustersession.client.logs import Line
from clustersession.frontends.jupyter.views import forms, overview, run_form
from clustersession.frontends.jupyter.views.curves import Marks
from clustersession.frontends.jupyter.views.folding import LineFolder
from clustersession.model.snapshot import Diagnosis, JobView, RankView, Snapshot
from clustersession.model.specs import JobSpec, Program
from tests import protocol


def test_the_typescript_messages_are_current():
    assert protocol.FILE.read_text() == protocol.typescript(), "run python -m tests.protocol"


def test_copies_and_repeats_are_folded_but_not_across_other_lines():
    printed = [(0, "a"), (0, "b"), (1, "a"), (1, "b"), (1, "b"), (0, "a")]
    rows = LineFolder().add(Line(0, 1, 1, f"node-{r}", r, "stdout", text) for r, text in printed)
    assert [(row.text, row.ranks, row.repeats) for row in rows] == [
        ("a", "0-1", 1),
        ("b", "0-1", 2),
        ("a", "0", 1),
    ]


def test_a_later_job_has_rows_of_its_own():
    rows = LineFolder().add(Line(0, job, 1, "node-0", 0, "stdout", "hello") for job in (1, 2))
    assert [row.text for row in rows] == ["hello", "Job 2 begins.", "hello"]


@pytest.mark.parametrize(
    ("choice", "typed", "field"),
    [
        ("local", {"name": "ok", "nodes": "two", "gpus": "0"}, "nodes"),
        ("local", {"nodes": "2", "idle_timeout": "soon"}, "idle_timeout"),
        ("ssh", {"nodes": "2"}, "hosts"),
        ("ssh", {"nodes": "2", "hosts": "n[1-"}, "hosts"),
        ("ssh", {"nodes": "3", "hosts": "n[1-2]"}, "nodes"),
        ("slurm", {"login": "far", "partition": "gpu", "time": "soon"}, "time"),
    ],
)
def test_an_error_is_put_beside_its_field(choice, typed, field):
    with pytest.raises(forms.FieldError) as refused:
        forms.read(choice, typed, Path.cwd())
    assert refused.value.field == field


@pytest.mark.parametrize(
    ("message", "worded"),
    [
        ("Pass `python=` or setup= to choose.", "Set “Python” or “Set-up commands” to choose."),
        ("nodes must be 1 or more", "“Nodes” must be 1 or more"),
        ("idle_timeout is no time", "“Stop when idle for” is no time"),
        ("Both nodes lack /opt/python=3 and 'idle_timeout'.", None),
    ],
)
def test_advice_has_the_forms_words(message, worded):
    assert forms.in_session_words(message, "ssh") == (worded or message)


def test_a_hang_shows_on_its_tiles_and_ends_the_forecast():
    ranks = [RankView(1, 1, n, f"node-{n}", 9, "running", False, step_seconds=1) for n in (0, 1)]
    job = JobView(1, "train.py", "running", 1, step=10, total_steps=70)

    def shown(job):
        snapshot = Snapshot("s", "local", "ready", 2, ranks=tuple(ranks), jobs=(job,))
        page = overview.overview("id", snapshot, job, 0)
        return [row[2] for row in page.ranks], page.job.seconds_left

    assert shown(job) == (["running", "running"], 60)
    hung = replace(job, alarm=Diagnosis("hang", 1, "node-1", "Rank 1 hangs."))
    assert shown(hung) == (["waiting", "hung"], None)


def test_a_kill_is_marked_on_its_own_job_and_another_new_attempt_is_a_rescale():
    timeline = [
        ("attempt", None, "Job 1, attempt 1: 2 ranks on node-0, node-1.", 1),
        ("attempt", None, "Job 2, attempt 1: 1 rank on node-10.", 2),
        ("kill", "node-3", "An idle one.", None),
        ("kill", "node-1", "node-1 was killed.", 1),
        ("attempt", None, "Job 1, attempt 2: 1 rank on node-0.", 1),
        ("attempt", None, "Job 2, attempt 2: 2 ranks on node-10, node-11.", 2),
    ]
    marks, columns = Marks([1, 2]), ("kind", "node", "message", "job")
    marks.add({"time": n, **dict(zip(columns, row, strict=True))} for n, row in enumerate(timeline))
    assert [(m.job, m.kind, m.time) for m in marks.found] == [(1, "kill", 3), (2, "rescale", 5)]


def test_a_job_runs_again_with_all_its_settings_but_not_without_its_variables(tmp_path):
    (tmp_path / "src").mkdir()
    script, folder = str(tmp_path / "src/t.py"), str(tmp_path)
    program = Program("script", script, ("--note", "a b"), folder, env={"TOKEN": "concealed"})
    spec = JobSpec("t.py", program, size=(1, 4), max_restarts=0, outputs=("out",), grace=3.0)
    typed = {field.name: field.value for field in run_form.fields(tmp_path, spec)}
    assert (typed["script"], typed["args"], typed["nodes"]) == ("src/t.py", "--note 'a b'", "1:4")
    with pytest.raises(forms.FieldError, match="Give TOKEN its value"):
        run_form.read(typed, tmp_path, spec)
    launch = run_form.read({**typed, "env": "TOKEN=x"}, tmp_path, spec)
    assert (launch.target, launch.folder) == (script, folder)
    kept = {"args": ["--note", "a b"], "nodes": (1, 4), "max_restarts": 0, "outputs": ("out",)}
    assert launch.options.items() >= {**kept, "grace": 3.0, "env": {"TOKEN": "x"}}.items()
