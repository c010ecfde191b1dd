"""Answers queries a page at a time, for the controller and for readers of an ended session."""

import contextlib
import json
import math
import sqlite3
from pathlib import Path
from typing import Any, BinaryIO

from clustersession.history.logfiles import segment_path
from clustersession.model.cells import CELLS_JOB
from clustersession.model.orders import Label
from clustersession.model.records import Chunk
from clustersession.model.trends import Point
from clustersession.wire import codec
from clustersession.wire.requests import (
    LogPage,
    Page,
    ParcelPage,
    Query,
    ReadLogs,
    ReadParcel,
    ReadState,
    ReadTable,
    ReadTrends,
    TablePage,
    TrendPage,
)

_PAGE_ROWS = 2000
_PAGE_BYTES = 4 << 20
_DROPPED = b"[Earlier lines were dropped, to keep the session's logs under their cap.]\n"


def answer(folder: Path, database: sqlite3.Connection, query: Query) -> Page:
    match query:
        case ReadTable():
            return _table(database, query)
        case ReadLogs():
            return logs(folder, database, query)
        case ReadTrends():
            return _trends(database, query)
        case ReadParcel():
            return _parcel(folder, query)
        case ReadState():
            return ParcelPage(database.execute("SELECT frame FROM state").fetchone()[0])


def _table(database: sqlite3.Connection, query: ReadTable) -> TablePage:
    conditions = ["id > :cursor"]
    conditions += (f"{c} = :{c}" for c in ("job", "rank") if getattr(query, c) is not None)
    found = database.execute(
        f"SELECT * FROM {query.table} WHERE {' AND '.join(conditions)} "
        f"ORDER BY id LIMIT {_PAGE_ROWS}",
        vars(query),
    )
    columns = tuple(column[0] for column in found.description[1:])
    rows = found.fetchall()
    cursor = rows[-1][0] if rows else query.cursor
    return TablePage(columns, [row[1:] for row in rows], cursor, len(rows) == _PAGE_ROWS)


def logs(folder: Path, database: sqlite3.Connection, query: ReadLogs) -> LogPage:
    # A cell worker that has no attempt yet is replaying what has been seen before.
    conditions = ["attempt > 0" if query.cells else "stream != 'shown'"]
    values: list[Any] = []
    jobs = None if query.job is None else (query.job, *[CELLS_JOB] * query.cells)
    for column, allowed in (("job", jobs), ("rank", query.ranks), ("node", query.nodes)):
        if allowed is not None:
            conditions.append(f"{column} IN ({','.join('?' * len(allowed))})")
            values += allowed
    if query.cursor is not None:
        conditions.append("id < ?" if query.backwards else "id > ?")
        values.append(query.cursor)
    if query.last is not None:
        conditions.append("id <= ?")
        values.append(query.last)
    order = f"id {'DESC' if query.backwards else 'ASC'} LIMIT {_PAGE_ROWS}"
    rows = database.execute(
        f"SELECT * FROM chunks WHERE {' AND '.join(conditions)} ORDER BY {order}", values
    ).fetchall()
    chunks, total = [], 0
    with contextlib.ExitStack() as stack:
        files: dict[int, BinaryIO] = {}
        for number, time, job, attempt, rank, node, stream, segment, offset, size, *name in rows:
            if size and segment not in files:
                files[segment] = stack.enter_context(segment_path(folder, segment).open("rb"))
            if size:
                files[segment].seek(offset)
            lines = files[segment].read(size) if size else _DROPPED
            chunks.append(
                Chunk(number, time, Label(job, attempt, rank, *name), node, stream, lines)
            )
            total += size
            if total >= _PAGE_BYTES:
                break
    more = len(chunks) < len(rows) or len(rows) == _PAGE_ROWS
    return LogPage(tuple(chunks), chunks[-1].id if chunks else query.cursor, more)


def _trends(database: sqlite3.Connection, query: ReadTrends) -> TrendPage:
    """One look-up a point, so that a week costs no more than a minute."""
    start, end = query.window or (0.0, math.inf)
    of_job = "" if query.job is None else "AND job = :job"

    def first(since: float, order: str = "ASC") -> tuple[float, str] | None:
        row: tuple[float, str] | None = database.execute(
            f"SELECT time, point FROM trends WHERE time BETWEEN :since AND :end {of_job} "
            f"ORDER BY time {order} LIMIT 1",
            {"since": since, "end": end, "job": query.job},
        ).fetchone()
        return row

    row, last = first(start), first(start, "DESC")
    if row is None or last is None:
        return TrendPage(())
    spacing, rows = (last[0] - row[0]) / max(1, query.points - 1), []
    while row and row != last:
        rows.append(row)
        row = first(row[0] + spacing + 1e-6)
    return TrendPage(tuple(codec.decode(Point, json.loads(text)) for _, text in (*rows, last)))


def _parcel(folder: Path, query: ReadParcel) -> ParcelPage:
    try:
        with (folder / "parcels" / Path(query.name).name).open("rb") as file:
            file.seek(query.offset)
            data = file.read(_PAGE_BYTES)
    except FileNotFoundError:
        return ParcelPage(None)
    return ParcelPage(data, more=len(data) == _PAGE_BYTES)
