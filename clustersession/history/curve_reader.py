"""Reads each curve at the finest level that fits, so that a week costs no more than a minute."""

import math
import sqlite3
from collections.abc import Iterable
from dataclasses import replace

from clustersession.history import migrations
from clustersession.history.curve_writer import (
    FAN,
    OF_CURVE,
    POINT_COLUMNS,
    curve_names,
    level_counts,
    stored_point,
)
from clustersession.model.trends import REPORTED, Curve, Point, merged
from clustersession.protocol.requests import CurvePage, ReadCurves


def curves(database: sqlite3.Connection, query: ReadCurves) -> CurvePage:
    old = {job: migrations.curves(database, job) for job in query.jobs}
    names = {job: curve_names(database, job) if old[job] is None else old[job] for job in old}
    every = _in_order(name for own in names.values() for name in own or ())
    found = [
        _thinned(job, name, points[name], query) if points else _read(database, job, name, query)
        for name in _chosen(every, query)
        for job, points in old.items()
        if name in (names[job] or ())
    ]
    return CurvePage(tuple(found), tuple(every))


def _in_order(names: Iterable[str]) -> list[str]:
    """The losses, the user's other values, and then what we measure."""
    return sorted(
        set(names),
        key=lambda name: (
            not name.startswith(REPORTED),
            name != f"{REPORTED}loss",
            "loss" not in name.lower(),
            name,
        ),
    )


def _chosen(names: list[str], query: ReadCurves) -> list[str]:
    if query.only is not None:
        return [query.only] if query.only in names else names[:1]
    reported = [name for name in names if name.startswith(REPORTED)]
    return [*reported[: query.most_reported], *names[len(reported) :]]


def _read(database: sqlite3.Connection, job: int, name: str, query: ReadCurves) -> Curve:
    counts = level_counts(database, job, name)
    first, end = _readings_within(database, job, name, counts, query.window)

    def fits(level: int) -> bool:
        oldest = database.execute(f"SELECT MIN(number) {OF_CURVE}", (job, name, level)).fetchone()
        return bool(end - first <= query.points * FAN**level and oldest[0] * FAN**level <= first)

    level = next(filter(fits, range(len(counts))), len(counts) - 1)
    settled = kept = 0
    if query.window is None:
        settled = FAN * counts[level + 1] if level + 1 < len(counts) else 0
        known_level, known = query.known.get(f"{job} {name}", (level, 0))
        kept = known if known_level == level else 0
    columns = POINT_COLUMNS if query.by_rank else POINT_COLUMNS.replace("spread", "NULL")
    between = f"SELECT number, {columns} {OF_CURVE} AND number >= ? AND number < ? ORDER BY number"
    points, reached = [], max(first, kept * FAN**level)
    for each in range(level, -1, -1):  # The newest readings are only in the finer levels.
        span = FAN**each
        for row in database.execute(between, (job, name, each, reached // span, end // span)):
            points.append(stored_point(row[1:]))
            reached = (row[0] + 1) * span
    return Curve(job, name, tuple(points), level, settled, kept)


def _readings_within(
    database: sqlite3.Connection,
    job: int,
    name: str,
    counts: list[int],
    window: tuple[float, float] | None,
) -> tuple[int, int]:
    """The number of the first, and the one after the last. Each level narrows them further."""
    first, end = 0, counts[0]
    if window is None:
        return first, end
    among = f"{OF_CURVE} AND number BETWEEN ? AND ?"
    for level in reversed(range(len(counts))):
        span = FAN**level
        part = (job, name, level, first // span, (end - 1) // span)
        before = database.execute(f"SELECT MAX(number) {among} AND time < ?", (*part, window[0]))
        if (number := before.fetchone()[0]) is not None:
            first = max(first, (number + 1) * span)
        after = database.execute(f"SELECT MIN(number) {among} AND time > ?", (*part, window[1]))
        if (number := after.fetchone()[0]) is not None:  # its earlier readings may be within
            end = min(end, (number + 1) * span if level else number)
    return first, end


def _thinned(job: int, name: str, points: list[Point], query: ReadCurves) -> Curve:
    start, end = query.window or (0, math.inf)
    within = [point for point in points if start <= point.time <= end]
    earlier, span = within[:-1], max(1, math.ceil(len(within) / query.points))
    fewer = [merged(earlier[at : at + span]) for at in range(0, len(earlier), span)] + within[-1:]
    return Curve(job, name, tuple(p if query.by_rank else replace(p, spread=None) for p in fewer))
