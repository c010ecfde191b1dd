from pathlib import Path

import pytest

from clustersession.client.logs import Line
from clustersession.frontends.jupyter.views import forms
from clustersession.frontends.jupyter.views.folding import LineFolder
from clustersession.history import reader
from clustersession.history.writer import Writer
from clustersession.model.trends import Point, spread_of
from clustersession.protocol.requests import ReadTrends
from tests import protocol


def test_the_typescript_messages_are_current():
    assert protocol.FILE.read_text() == protocol.typescript(), "run python -m tests.protocol"


def test_many_ranks_are_a_band_and_their_outliers():
    spread = spread_of({rank: 100 + rank % 5 for rank in range(512)} | {17: 900, 300: 1})
    assert (spread.low, spread.median, spread.high) == (100, 102, 104)
    assert spread.ranks == {17: 900, 300: 1}


def test_trends_are_thinned_evenly_and_keep_their_last_point(tmp_path):
    writer = Writer(tmp_path)
    for second in range(1000):
        writer.add_point(Point(second, 1 + second // 500, second, {}))

    def steps(*query):
        return [p.step for p in reader.answer(tmp_path, writer.database, ReadTrends(*query)).points]

    assert steps(5) == [0, 250, 500, 750, 999]
    assert steps(2, 2) == [500, 999]
    assert steps(50, None, (10, 12)) == [10, 11, 12]
    assert steps(50, 3) == []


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
