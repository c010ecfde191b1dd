"""Finds one page of log lines. It looks through a bounded stretch, however rare they are."""

import itertools
import sqlite3
from pathlib import Path
from typing import Any

from clustersession.history import logfiles
from clustersession.history.word_filter import WordFilter
from clustersession.model.orders import NO_JOB, NO_RANK, Label
from clustersession.model.records import Chunk
from clustersession.protocol.requests import LogPage, ReadLogs

WINDOW_CHUNKS = 1000
WINDOW_BYTES = 512 << 10
PAGE_WINDOWS = 16
_MOST_HITS = 200  # With more in one window, it is less work to send all of its lines.
_DROPPED = b"[Earlier lines were dropped, to keep the session's logs under their cap.]\n"
_GAP = b"[Lines are missing here: the disk that holds the session's history was full.]\n"


class LogSearch:
    """A stretch from `low` to `high` is the chunks with `low < id <= high`."""

    def __init__(self, folder: Path, database: sqlite3.Connection, query: ReadLogs) -> None:
        self._folder, self._database, self._query = folder, database, query
        self._word_filter = WordFilter(query.words) if query.words else None
        self._jobs: tuple[int, ...] | None = None
        if query.job is not None:
            self._jobs = (query.job, NO_JOB) if query.cells else (query.job,)
        self._filter, self._values = _filter(query, self._jobs)

    def page(self) -> LogPage:
        query, newest = self._query, self._number("SELECT MAX(id) FROM chunks")
        low, high = 0, min(newest, newest if query.last is None else query.last)
        if query.cursor is not None:
            low, high = (0, min(high, query.cursor)) if query.backwards else (query.cursor, high)
        dropped, reached = self._dropped(low, high), max(low, high)
        low, high = self._narrowed(low, high)
        chunks, size = [] if query.backwards else dropped, 0
        for _ in range(PAGE_WINDOWS):
            if low >= high or len(chunks) >= WINDOW_CHUNKS or size >= WINDOW_BYTES:
                break
            if query.backwards:
                edge = self._last_window(low, high)
                found, high = self._within(edge, high)[::-1], edge
            else:
                edge = self._first_window(low, high)
                found, low = self._within(low, edge), edge
            chunks += found
            size += sum(len(chunk.lines) for chunk in found)
        if low < high:
            return LogPage(tuple(chunks), high if query.backwards else low, True, newest=newest)
        if query.backwards:
            return LogPage((*chunks, *dropped), 0, False, newest=newest)
        return LogPage(tuple(chunks), reached, False, newest=newest)

    def _narrowed(self, low: int, high: int) -> tuple[int, int]:
        """The part of the stretch that holds the job's lines."""
        if self._jobs is None or len(self._jobs) > 1:
            return low, high
        first = self._number("SELECT MIN(id) FROM chunks WHERE job = ?", *self._jobs)
        last = self._number("SELECT MAX(id) FROM chunks WHERE job = ?", *self._jobs)
        return max(low, first - 1), min(high, last)

    def _first_window(self, low: int, high: int) -> int:
        """The end of the stretch's first window. A window lies in one segment."""
        following = "SELECT id FROM chunks WHERE id > ? ORDER BY id LIMIT 1 OFFSET ?"
        first = self._number(following, low, 0) or high
        by_count = self._number(following, low, WINDOW_CHUNKS - 1) or high
        limit = min(high, by_count, first + WINDOW_BYTES)
        return (
            self._number("SELECT MAX(id) FROM chunks WHERE id <= ?", limit)
            if first < high
            else high
        )

    def _last_window(self, low: int, high: int) -> int:
        """The start of the stretch's last window."""
        preceding = "SELECT id FROM chunks WHERE id <= ? ORDER BY id DESC LIMIT 1 OFFSET ?"
        last = self._number(preceding, high, 0)
        by_count = self._number(preceding, high, WINDOW_CHUNKS)
        return max(low, by_count, last - WINDOW_BYTES)

    def _within(self, low: int, high: int) -> list[Chunk]:
        if (
            self._word_filter
            and (filtered := self._filtered(self._word_filter, low, high)) is not None
        ):
            return filtered
        rows = self._rows(low, high)
        if not rows:
            return []
        start = rows[0][0] - rows[0][1]
        data = logfiles.read(self._folder, start, rows[-1][0])
        return [_chunk(row, data[row[0] - row[1] - start : row[0] - start]) for row in rows]

    def _filtered(self, word_filter: WordFilter, low: int, high: int) -> list[Chunk] | None:
        """The file is searched first, and the index only for the lines that are found."""
        first = self._row_at(low)
        end = self._number("SELECT MAX(id) FROM chunks WHERE id <= ?", high)
        if end <= low:
            return []
        data = logfiles.read(self._folder, start := first[0] - first[1], end)
        gaps = self._database.execute(
            "SELECT 1 FROM chunks INDEXED BY gaps WHERE size = 0 AND id > ? AND id <= ?", (low, end)
        ).fetchall()
        if gaps or not word_filter.can_filter(data):
            return None
        hits = list(itertools.islice(word_filter.lines(data), _MOST_HITS + 1))
        if len(hits) > _MOST_HITS:
            return None
        by_chunk: dict[int, list[bytes]] = {}
        chunk = 0
        for begins, ends in hits:
            if start + ends > chunk:
                chunk = self._row_at(start + ends - 1)[0]
            by_chunk.setdefault(chunk, []).append(data[begins:ends])
        rows = (row for chunk in by_chunk for row in self._rows(chunk - 1, chunk))
        return [_chunk(row, b"".join(by_chunk[row[0]])) for row in rows]

    def _row_at(self, position: int) -> Any:
        query = "SELECT id, size FROM chunks WHERE id > ? ORDER BY id LIMIT 1"
        return self._database.execute(query, (position,)).fetchone()

    def _rows(self, low: int, high: int) -> list[Any]:
        return self._database.execute(
            f"SELECT * FROM chunks NOT INDEXED WHERE id > ? AND id <= ? AND {self._filter} "
            "ORDER BY id",
            (low, high, *self._values),
        ).fetchall()

    def _dropped(self, low: int, high: int) -> list[Chunk]:
        """One notice, if the cap has taken lines from this stretch."""
        of_job = "" if self._jobs is None else f"AND job IN ({_marks(self._jobs)})"
        # A cell's stretch can lie wholly before the last chunk that went.
        rows = self._database.execute(
            f"SELECT chunk, time, job, attempt FROM dropped WHERE chunk > ? {of_job} "
            "ORDER BY chunk DESC LIMIT 1",
            (low, *(self._jobs or ())),
        )
        return [
            Chunk(chunk, time, Label(job, attempt, NO_RANK), "", "notice", _DROPPED)
            for chunk, time, job, attempt in rows
            if low < high
        ]

    def _number(self, query: str, *values: int) -> int:
        row = self._database.execute(query, values).fetchone()
        return (row and row[0]) or 0


def _filter(query: ReadLogs, jobs: tuple[int, ...] | None) -> tuple[str, list[Any]]:
    # A cell worker that has no attempt yet is replaying what has been seen before.
    conditions = ["attempt > 0" if query.cells else "stream != 'shown'"]
    values: list[Any] = []
    for column, allowed in (("job", jobs), ("rank", query.ranks), ("node", query.nodes)):
        if allowed is not None:
            conditions.append(f"{column} IN ({_marks(allowed)})")
            values += allowed
    if query.role is not None:
        conditions.append("(role = ? OR substr(role, 1, instr(role || '/', '/') - 1) = ?)")
        values += [query.role] * 2
    return " AND ".join(conditions), values


def _marks(values: tuple[Any, ...]) -> str:
    return ",".join("?" * len(values))


def _chunk(row: Any, lines: bytes) -> Chunk:
    number, size, time, node, stream, *label = row
    return Chunk(number, time, Label(*label), node, stream, lines if size else _GAP)
