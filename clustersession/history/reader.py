"""Answers queries a page at a time, for the controller and for readers of an ended session."""

import sqlite3
from pathlib import Path

from clustersession.history import migrations
from clustersession.history.curve_reader import curves
from clustersession.history.search import LogSearch
from clustersession.model.specs import JobSpec
from clustersession.protocol import codec
from clustersession.protocol.requests import (
    BlobPage,
    JobSpecs,
    LogPage,
    Page,
    Query,
    ReadBlob,
    ReadCurves,
    ReadJobSpecs,
    ReadLogs,
    ReadTable,
    TablePage,
)

_PAGE_ROWS = 2000
_SCANNED_ROWS = 20_000
_PAGE_BYTES = 4 << 20


def answer(folder: Path, database: sqlite3.Connection, query: Query) -> Page:
    match query:
        case ReadTable():
            return _table(database, query)
        case ReadLogs():
            return logs(folder, database, query)
        case ReadCurves():
            return curves(database, query)
        case ReadBlob():
            return _blob(folder, query)
        case ReadJobSpecs():
            rows = migrations.job_specs(database).items()
            return JobSpecs({job: codec.decode(JobSpec, spec) for job, spec in rows})


def _table(database: sqlite3.Connection, query: ReadTable) -> TablePage:
    of_job = "" if query.job is None else "AND job = :job"
    following = f"FROM {migrations.table(database, query.table)} WHERE id > :cursor {of_job}"
    span = _PAGE_ROWS if query.rank is None else _SCANNED_ROWS
    edge = database.execute(
        f"SELECT id {following} ORDER BY id LIMIT 1 OFFSET {span - 1}", vars(query)
    ).fetchone()
    within = f"AND id <= {edge[0]}" if edge else ""
    of_rank = "" if query.rank is None else "AND rank = :rank"
    found = database.execute(
        f"SELECT * {following} {within} {of_rank} ORDER BY id LIMIT {_PAGE_ROWS}", vars(query)
    )
    columns = tuple(column[0] for column in found.description[1:])
    rows = found.fetchall()
    cursor = rows[-1][0] if rows else query.cursor
    if edge and len(rows) < _PAGE_ROWS:
        cursor = edge[0]
    more = edge is not None or len(rows) == _PAGE_ROWS
    mark = database.execute(f"SELECT 1 FROM thinned WHERE name = :table {of_job}", vars(query))
    return TablePage(columns, [row[1:] for row in rows], cursor, more, bool(mark.fetchall()))


def logs(folder: Path, database: sqlite3.Connection, query: ReadLogs) -> LogPage:
    return LogSearch(folder, database, query).page()


def _blob(folder: Path, query: ReadBlob) -> BlobPage:
    try:
        with (folder / "parcels" / Path(query.name).name).open("rb") as file:
            file.seek(query.offset)
            data = file.read(_PAGE_BYTES)
    except FileNotFoundError:
        return BlobPage(None)
    return BlobPage(data, more=len(data) == _PAGE_BYTES)
