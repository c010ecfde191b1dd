"""Stores each job's curves at every coarseness, so that no reader has to thin them.

Level 0 has a point for each reading. A point of the next level stands for `FAN` in a row, and is
written once there is a later one. So the latest reading is never part of a coarser point.
"""

import itertools
import json
import sqlite3
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from clustersession.history.journal import Journal
from clustersession.model.records import Report
from clustersession.model.trends import REPORTED, Point, Spread, merged, point_of

FAN = 4
KEPT_POINTS = 20_000  # the newest of each level
MOST_REPORTED = 200  # names of one job
POINT_COLUMNS = "time, step, readings, mean, least, most, not_finite, spread"
OF_CURVE = "FROM curves WHERE job = ? AND name = ? AND level = ?"
# A rank's value joins the other ranks' if it lags by a few readings, or by many in a few seconds.
_FEW_READINGS, _MANY_READINGS, _FEW_SECONDS = 16, 256, 3.0
_CURVES_IN_MEMORY = 2000
_DROPPED_AT_ONCE = 256

_Row = tuple[int, int, Point]  # with its level and its number there


@dataclass
class _Reading:
    """It is open while more ranks may report the same step."""

    key: Hashable
    number: int
    time: float
    step: int | None
    by_rank: dict[int, float] = field(default_factory=dict)
    is_written: bool = False


class _Curve:
    def __init__(self, database: sqlite3.Connection, job: int, name: str) -> None:
        self._unwritten: list[_Row] = []
        self._open: deque[_Reading] = deque()
        self._by_key: dict[Hashable, _Reading] = {}
        self._last: dict[int, tuple[int, int | None, int]] = {}  # attempt, step and its repeats
        counts = level_counts(database, job, name)
        self._next = counts[0] if counts else 0
        self._unmerged: list[list[Point]] = []  # of each level
        for level, above in enumerate([*counts[1:], 0]):
            query = f"SELECT {POINT_COLUMNS} {OF_CURVE} AND number >= ? ORDER BY number"
            rows = database.execute(query, (job, name, level, FAN * above))
            self._unmerged.append([stored_point(row) for row in rows])

    def add_value(self, report: Report, value: float) -> None:
        last = self._last.get(report.rank)
        repeats = last[2] + 1 if last and last[:2] == (report.attempt, report.step) else 0
        key = self._last[report.rank] = (report.attempt, report.step, repeats)
        reading = self._by_key.get(key) or self._reading_ahead_of(report)
        if reading is None or report.rank in reading.by_rank:
            reading = self._by_key[key] = _Reading(key, self._next, report.time, report.step)
            self._open.append(reading)
            self._next += 1
        reading.by_rank[report.rank], reading.is_written = value, False
        if len(reading.by_rank) >= report.world_size:
            self._close_up_to(reading.number)
        while len(self._open) > _FEW_READINGS and (
            len(self._open) > _MANY_READINGS or report.time - self._open[0].time > _FEW_SECONDS
        ):
            self._close_up_to(self._open[0].number)

    def add_point(self, point: Point) -> None:
        self._append(0, self._next, point)
        self._next += 1

    def take_unwritten(self) -> list[_Row]:
        rows, self._unwritten = self._unwritten, []
        for reading in self._open:
            if not reading.is_written:
                reading.is_written = True
                point = point_of(reading.time, reading.step, reading.by_rank)
                rows.append((0, reading.number, point))
        return rows

    def _reading_ahead_of(self, report: Report) -> _Reading | None:
        """Where ranks do not keep in step, one that lags joins those that reported just before."""
        for reading in itertools.islice(reversed(self._open), _FEW_READINGS):
            is_ahead = (reading.step or 0) > (report.step or 0)
            is_recent = 0 <= report.time - reading.time <= _FEW_SECONDS
            if is_ahead and is_recent and report.rank not in reading.by_rank:
                return reading
        return None

    def _close_up_to(self, number: int) -> None:
        while self._open and self._open[0].number <= number:
            reading = self._open.popleft()
            if self._by_key.get(reading.key) is reading:
                del self._by_key[reading.key]
            self._append(0, reading.number, point_of(reading.time, reading.step, reading.by_rank))

    def _append(self, level: int, number: int, point: Point) -> None:
        self._unwritten.append((level, number, point))
        if level == len(self._unmerged):
            self._unmerged.append([])
        waiting = self._unmerged[level]
        waiting.append(point)
        while len(waiting) > FAN:
            self._append(level + 1, (number + 1 - len(waiting)) // FAN, merged(waiting[:FAN]))
            del waiting[:FAN]


class CurveWriter:
    def __init__(self, database: sqlite3.Connection, journal: Journal) -> None:
        self._database, self._journal = database, journal
        self._curves: dict[tuple[int, str], _Curve] = {}
        self._changed: dict[tuple[int, str], _Curve] = {}
        self._names: dict[int, set[str]] = {}  # that each job has reported

    def add_report(self, job: int, report: Report) -> bool:
        """Whether all of its values have a curve."""
        if (names := self._names.get(job)) is None:
            stored = curve_names(self._database, job)
            names = self._names[job] = {name for name in stored if name.startswith(REPORTED)}
        has_room = True
        for given, value in report.values.items():
            # SQLite refuses text that is not UTF-8.
            name = REPORTED + given.encode(errors="backslashreplace").decode()
            if name not in names and len(names) >= MOST_REPORTED:
                has_room = False
            elif given != "total_steps":
                names.add(name)
                self._curve(job, name).add_value(report, value)
        return has_room

    def add_points(self, job: int, points: Mapping[str, Point]) -> None:
        for name, point in points.items():
            self._curve(job, name).add_point(point)

    def flush(self) -> None:
        """Readings are written only here, since each of many ranks changes them again."""
        while self._changed:
            (job, name), curve = self._changed.popitem()
            rows = curve.take_unwritten()
            self._journal.change(
                "REPLACE INTO curves VALUES (?,?,?,?, ?,?,?,?,?,?,?,?)",
                *((job, name, level, number, *_columns(point)) for level, number, point in rows),
            )
            for level, number, _ in rows:
                if number > KEPT_POINTS and number % _DROPPED_AT_ONCE == 0:
                    oldest = (job, name, level, number - KEPT_POINTS)
                    self._journal.change(f"DELETE {OF_CURVE} AND number < ?", oldest)
        if len(self._curves) > _CURVES_IN_MEMORY:  # those still in use are read again
            self._curves.clear()
            self._names.clear()

    def _curve(self, job: int, name: str) -> _Curve:
        if (curve := self._curves.get((job, name))) is None:
            curve = self._curves[job, name] = _Curve(self._database, job, name)
        self._changed[job, name] = curve
        return curve


def curve_names(database: sqlite3.Connection, job: int) -> list[str]:
    """One look-up a name, where DISTINCT would read every point."""
    names, following = [""], "SELECT MIN(name) FROM curves WHERE job = ? AND name > ?"
    while name := database.execute(following, (job, names[-1])).fetchone()[0]:
        names.append(name)
    return names[1:]


def level_counts(database: sqlite3.Connection, job: int, name: str) -> list[int]:
    """How many points each level has had, with those that were dropped."""
    counts: list[int] = []
    query = f"SELECT MAX(number) {OF_CURVE}"
    while (last := database.execute(query, (job, name, len(counts))).fetchone()[0]) is not None:
        counts.append(last + 1)
    return counts


def stored_point(row: Any) -> Point:
    time, step, readings, mean, least, most, not_finite, text = row
    spread = None
    if text:
        count, low, median, high, ranks = json.loads(text)
        spread = Spread(count, low, median, high, dict(ranks))
    return Point(time, step, readings, mean, least, most, bool(not_finite), spread)


def _columns(point: Point) -> tuple[Any, ...]:
    *figures, spread = vars(point).values()
    if spread is None:
        return (*figures, None)
    parts = (spread.count, spread.low, spread.median, spread.high, [*spread.ranks.items()])
    return (*figures, json.dumps(parts))
