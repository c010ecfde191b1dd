"""What charts are made of: every value while they fit, and then the extremes and NaNs."""

import contextlib
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

from clustersession.controller.trends import Trends
from clustersession.history import curve_writer, database, reader, thinning
from clustersession.history.writer import Writer
from clustersession.model.orders import Label
from clustersession.model.records import Report
from clustersession.model.snapshot import JobView, Snapshot
from clustersession.model.trends import spread_of
from clustersession.protocol import codec
from clustersession.protocol.requests import ReadCurves


@pytest.fixture
def writer(tmp_path):
    return Writer(tmp_path)


def report(writer, losses, job=1, first=0, rank=0, world_size=1):
    numbered = enumerate(losses, first)
    writer.add_reports(
        job, [Report(13 * n, 1, n, rank, world_size, {"loss": loss}) for n, loss in numbered]
    )
    writer.commit()


def curve(writer, points=100, job=1, **more):
    page = reader.answer(writer.folder, writer.database, ReadCurves((job,), points, **more))
    [found] = page.curves
    return found


def test_many_ranks_are_a_band_and_their_outliers():
    spread = spread_of({rank: 100 + rank % 5 for rank in range(512)} | {17: 900, 300: 1})
    assert (spread.low, spread.median, spread.high) == (100, 102, 104)
    assert spread.ranks == {17: 900, 300: 1}


def test_every_value_is_kept_while_they_fit_and_jobs_stay_apart(writer):
    report(writer, range(100, 51, -1))
    report(writer, [7], job=2)
    assert [point.mean for point in curve(writer).points] == list(range(100, 51, -1))
    assert [point.mean for point in curve(writer, job=2).points] == [7]


@pytest.mark.parametrize("length", [1024, 1025, 4099])
def test_then_spikes_nans_and_the_latest_value_are(writer, length):
    losses = [1.0] * (length - 1) + [0.5]
    losses[333], losses[555], losses[777] = 90.0, -4.0, math.nan
    report(writer, losses)
    points = curve(writer, 50).points
    assert len(points) < 50 + 16
    assert sum(point.readings for point in points) == length
    assert (max(p.most for p in points), min(p.least for p in points)) == (90, -4)
    [flagged] = [point for point in points if point.not_finite]
    assert flagged.step - flagged.readings < 777 <= flagged.step
    assert (points[-1].step, points[-1].mean) == (length - 1, 0.5)
    zoomed = curve(writer, 50, window=(13 * 330, 13 * 335)).points
    assert [point.mean for point in zoomed] == [1, 1, 1, 90, 1, 1]


def test_the_ranks_values_of_a_step_are_one_point_whenever_they_come(writer):
    report(writer, [1, 2, 3], world_size=2)
    assert [point.mean for point in curve(writer).points] == [1, 2, 3]
    report(writer, [3, math.inf], rank=1, world_size=2)
    points = curve(writer).points
    assert [(p.mean, p.not_finite) for p in points] == [(2, False), (2, True), (3, False)]
    assert points[0].spread.ranks == {0: 1, 1: 3}


def test_ranks_that_are_far_apart_in_steps_share_the_points_of_their_time(writer):
    for tick in range(200):
        for rank, step in enumerate((500 + tick, tick, 100 + tick)):
            writer.add_reports(1, [Report(tick + rank / 9, 1, step, rank, 3, {"loss": rank})])
    writer.commit()
    assert [point.mean for point in curve(writer, 999).points] == [1] * 200


def test_steps_that_repeat_or_are_missing_lose_no_value(writer):
    steps = [None, None, 0, 0, 1, 0, 1]
    writer.add_reports(1, [Report(n, 1, step, 0, 2, {"x": n}) for n, step in enumerate(steps)])
    writer.commit()
    assert [point.mean for point in curve(writer).points] == list(range(7))


def test_a_later_controller_goes_on_with_the_same_points(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    whole, parted = Writer(tmp_path / "a"), Writer(tmp_path / "b")
    report(whole, range(700), world_size=2)
    report(whole, range(700, 1500), first=700)
    report(parted, range(700), world_size=2)
    parted.close()
    report(parted := Writer(tmp_path / "b"), range(700, 1500), first=700)
    assert curve(parted) == curve(whole)


def test_a_reader_gets_only_what_it_lacks(writer):
    report(writer, range(1000))
    before = curve(writer)
    report(writer, range(1000, 1100), first=1000)
    news = curve(writer, known={"1 reported:loss": (before.level, before.settled)})
    assert news.kept > 50
    assert before.points[: news.kept] + news.points == curve(writer).points


def test_old_detail_is_dropped_and_its_extremes_stay(writer, monkeypatch):
    monkeypatch.setattr(curve_writer, "KEPT_POINTS", 256)
    report(writer, [50 if step == 9 else 1 for step in range(5000)])
    assert writer.database.execute("SELECT COUNT(*) FROM curves").fetchone()[0] < 1500
    assert max(point.most for point in curve(writer, window=(0, 13 * 20)).points) == 50


def test_huge_values_stay_finite_since_a_page_cannot_read_infinity(writer):
    for rank in (0, 1):
        report(writer, [1.7976931348623157e308] * 30, rank=rank, world_size=2)
    json.dumps(codec.encode(curve(writer, 2), []), allow_nan=False)


def test_names_beyond_the_limit_are_announced(writer):
    writer.add_reports(1, [Report(0, 1, 0, 0, 1, {f"\udc80{n}": n for n in range(300)})])
    writer.commit()
    assert len(reader.answer(writer.folder, writer.database, ReadCurves((1,), 9)).names) == 200
    [(message,)] = writer.database.execute("SELECT message FROM events")
    assert "first 200 values" in message


def test_thinned_reports_keep_a_spike_and_a_nan(writer, monkeypatch):
    monkeypatch.setitem(thinning.LIMITS, "reports", thinning.Limit(500, 100))
    losses = [1 + step % 7 / 10 for step in range(8000)]
    losses[1001], losses[2003] = 40, math.nan
    for first in range(0, 8000, 50):
        report(writer, losses[first : first + 50], first=first)
    steps = {step for (step,) in writer.database.execute("SELECT step FROM reports")}
    assert len(steps) <= 500
    assert {step for step in steps if step % 2 and step < 7000} == {1001, 2003}


def test_a_released_history_still_has_its_charts():
    folder = Path(__file__).parents[1] / "stored/format-1/home/sessions/stored/1"
    with contextlib.closing(database.open_for_reading(folder)) as history:
        rows = history.execute("SELECT point FROM trends WHERE job = 1 ORDER BY time")
        stored = [json.loads(text)["spreads"].get("reported:loss") for (text,) in rows]
        first, *_ = reader.answer(folder, history, ReadCurves((1,), 100)).curves
    assert first.name == "reported:loss"
    assert [point.mean for point in first.points] == [each["median"] for each in stored if each]


def test_a_pause_is_no_step():
    trends, job, times = Trends(), JobView(1, "train", "running", 1), []
    for now, step in ((0, 0), (1, 10), (2, None), (3, None), (4, 11), (5, 21)):
        if step is not None:
            trends.add(Label(1, 1, 0), Report(now, 1, step, 0, 1, {}))
        seen = replace(job, state="paused" if step is None else "running")
        points = trends.take_points(Snapshot("s", "local", "ready", 1, jobs=(seen,)), now)
        times += [point.mean for point in points.get(1, {}).values()]
    assert times == [0.1, 0.1]
