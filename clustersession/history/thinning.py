"""Keeps a table under a number of rows, by thinning its old ones evenly.

A row's level says how coarse a view still needs it: of a series' rows, those of level n or more
are the first in each stretch of 2^(n-1) steps or seconds. The lowest level goes first, so a
series that is rare stays whole, and all ranks keep the same steps. Spikes and NaNs go last.
"""

import math
import sqlite3
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from clustersession.history.journal import Journal

_FIRST = 65  # the level of a series' first row, above all others
_SPIKE = 24  # as coarse as one row in eight million steps
_STRETCH = 256  # rows of a series
_LEARNING = 16  # the first rows, which only show what is usual
_MOST_SERIES = 100_000


@dataclass(frozen=True)
class Limit:
    rows: int
    whole: int  # the newest so many are never thinned

    @property
    def slack(self) -> int:
        """Thinning goes this far under the limit, so that it runs seldom and is soon over."""
        return min(500, self.rows // 10)


LIMITS = {
    "metrics": Limit(500_000, 100_000),
    "reports": Limit(1_000_000, 200_000),  # of each job
}


class Levels:
    def __init__(self) -> None:
        self._last: dict[Hashable, tuple[int, int]] = {}  # the clock, and how often it was seen

    def next(self, series: Hashable, clock: int) -> int:
        if len(self._last) > _MOST_SERIES:
            self._last.clear()
        before, repeats = self._last.get(series, (None, 0))
        if clock == before:  # as for reports without a step, which are then counted instead
            self._last[series] = (clock, repeats + 1)
            return (repeats ^ (repeats + 1)).bit_length()
        self._last[series] = (clock, 0)
        return _FIRST if before is None else (before ^ clock).bit_length()


@dataclass
class _Range:
    """Of one value, over the present stretch and the one before."""

    rows: int = 0
    low: float = math.inf
    high: float = -math.inf
    earlier: tuple[float, float] = (math.inf, -math.inf)
    had_nan: bool = False

    def stands_out(self, value: float) -> bool:
        self.rows += 1
        if self.rows % _STRETCH == 0:
            self.earlier, self.low, self.high = (self.low, self.high), math.inf, -math.inf
            self.had_nan = False
        if not math.isfinite(value):
            is_first, self.had_nan = not self.had_nan, True
            return is_first
        low, high = min(self.low, self.earlier[0]), max(self.high, self.earlier[1])
        self.low, self.high = min(self.low, value), max(self.high, value)
        return self.rows > _LEARNING and not low - (high - low) <= value <= high + (high - low)


class Spikes:
    """Finds values that are not finite, or far outside the range of those just before them."""

    def __init__(self) -> None:
        self._ranges: dict[Hashable, list[_Range]] = {}

    def next(self, series: Hashable, values: Mapping[str, float]) -> int:
        """The level that the row needs for this."""
        if len(self._ranges) > _MOST_SERIES:
            self._ranges.clear()
        if (ranges := self._ranges.get(series)) is None:
            ranges = self._ranges[series] = [_Range() for _ in values]
        return _SPIKE if sum(map(_Range.stands_out, ranges, values.values())) else 0


class Thinner:
    """Thins one table, or one job's part of it. Make it before any rows are added."""

    def __init__(
        self, database: sqlite3.Connection, journal: Journal, table: str, job: int | None
    ) -> None:
        self._database, self._journal, self._table = database, journal, table
        self._rows = f"FROM {table} WHERE {'1' if job is None else f'job = {job}'}"
        self._count: int = database.execute(f"SELECT COUNT(*) {self._rows}").fetchone()[0]
        self.limit = LIMITS[table]

    def added(self, rows: int) -> bool:
        """Whether others had to go."""
        self._count += rows
        if self._count <= self.limit.rows:
            return False
        newest = self._database.execute(f"SELECT MAX(id) {self._rows}").fetchone()[0]
        for level in range(_FIRST + 1):
            if (excess := self._count - self.limit.rows + self.limit.slack) <= 0:
                break
            self._count -= self._journal.change(
                f"DELETE FROM {self._table} WHERE id IN "
                f"(SELECT id {self._rows} AND level = ? AND id <= ? ORDER BY id LIMIT ?)",
                (level, newest - self.limit.whole, excess),
            )
        return True
