"""Keeps a table under a number of rows, by thinning its old ones evenly.

A row's level says how coarse a view still needs it: of a series' rows, those of level n or more
are the first in each stretch of 2^(n-1) steps or seconds. The lowest level goes first, so a
series that is rare stays whole, and all ranks keep the same steps.
"""

import sqlite3
from collections.abc import Hashable
from dataclasses import dataclass

from clustersession.history.journal import Journal

_FIRST = 65  # the level of a series' first row, above all others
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
    "trends": Limit(50_000, 20_000),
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
