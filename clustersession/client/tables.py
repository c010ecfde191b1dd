"""Tables as DataFrames. pandas is imported only when one is made."""

import json
import logging
import shlex
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from clustersession.client.connection import Connection
from clustersession.client.logs import Line
from clustersession.model.checkup import NodeReport
from clustersession.model.metrics import LOAD_COLUMNS
from clustersession.model.orders import NO_JOB, NO_RANK
from clustersession.model.snapshot import Snapshot
from clustersession.model.specs import JobSpec
from clustersession.protocol.requests import ReadJobSpecs, ReadTable, TablePage

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]

NODES = ("node", "state", "host", "address", "cpus", "gpus", "pid", "restarts", "detail", "job")
RANKS = ("job", "attempt", "rank", "node", "pid", "state", "step", "warm", *LOAD_COLUMNS, "role")
_SPLIT = ("data_seconds", "compute_seconds", "wait_seconds")
METRICS = ("time", "job", "attempt", "node", "rank", *LOAD_COLUMNS, "role", "pid")
EVENTS = ("time", "kind", "node", "message", "job")
HISTORY = ("time", "attempt", "step", "rank", "world_size")
_TYPES = {
    **dict.fromkeys(("job", "attempt", "rank", "pid", "step", "cpus", "gpus", "world_size"), int),
    **dict.fromkeys(_SPLIT, float),
    **LOAD_COLUMNS,
}
_OWN = "user:"  # marks a reported column, until all pages are known
_log = logging.getLogger("clustersession")


class RowReader:
    """Each read goes on where the last one ended."""

    def __init__(self, connection: Connection, query: ReadTable) -> None:
        self._connection, self._query = connection, query

    async def read(self) -> list[Row]:
        rows: list[Row] = []
        while True:
            page: TablePage = await self._connection.read(self._query)
            rows += (dict(zip(page.columns, row, strict=True)) for row in page.rows)
            self._query = replace(self._query, cursor=page.cursor)
            if not page.more:
                return rows


def nodes(snapshot: Snapshot) -> "pd.DataFrame":
    import pandas as pd

    columns = (*NODES, "hourly_price") if snapshot.cost else NODES
    table = frame(map(asdict, snapshot.nodes), columns)
    left = [node.ends_at and max(0, round(node.ends_at - time.time())) for node in snapshot.nodes]
    return table.assign(time_left=pd.to_timedelta(pd.Series(left, dtype=float), unit="s"))


def checkup(reports: Iterable[NodeReport]) -> "pd.DataFrame":
    import pandas as pd

    rows = []
    for row in map(asdict, reports):
        seen = row.pop("environment") or {}
        problems, packages = row.pop("problems"), seen.pop("packages", {})
        del row["failure"]  # it is among the problems
        seen.pop("logout", None)
        rows.append({**row, **seen, **packages, "problems": list(problems)})
    return pd.DataFrame(rows)


def ranks(snapshot: Snapshot) -> "pd.DataFrame":
    rows = [{**asdict(rank), **asdict(rank.load)} for rank in snapshot.ranks]
    for row in rows:
        row.update({f"{part}_seconds": value for part, value in (row["split"] or {}).items()})
    return frame(rows, (*RANKS, *_SPLIT))


def logs(lines: list[Line]) -> "pd.DataFrame":
    return frame(lines, Line._fields)


async def metrics(connection: Connection) -> "pd.DataFrame":
    table, thinned = await _whole(connection, ReadTable("metrics"), _plain)
    return _flagged(_typed(table, METRICS), thinned, "load samples")


async def history(connection: Connection, job: int) -> "pd.DataFrame":
    table, thinned = await _whole(connection, ReadTable("reports", job), _with_reported)
    return _flagged(_tidied(table.drop(columns="job"), HISTORY), thinned, f"reports of job {job}")


async def history_of_all(connection: Connection) -> "pd.DataFrame":
    table, thinned = await _whole(connection, ReadTable("reports"), _with_reported)
    specs: dict[int, JobSpec] = (await connection.read(ReadJobSpecs())).specs
    table = table[table["job"] != NO_JOB]
    names = {job: spec.name for job, spec in specs.items()}
    args = {job: spec.args_text or shlex.join(spec.program.args) for job, spec in specs.items()}
    table = table.assign(name=table["job"].map(names), args=table["job"].map(args))
    table = _tidied(table, ("job", "name", "args", *HISTORY))
    table = table.sort_values("job", kind="stable", ignore_index=True)
    return _flagged(table, thinned, "reports of some jobs")


def _tidied(table: "pd.DataFrame", ours: tuple[str, ...]) -> "pd.DataFrame":
    """In the order of time, with our columns first and the reported ones under their own names."""
    names = _column_names(table.columns, ours)
    table = table[[*ours, *names]].rename(columns=names)
    table = table.sort_values("time", kind="stable", ignore_index=True)
    table[list(ours)] = _typed(table, ours)
    return table


async def _whole(
    connection: Connection, query: ReadTable, convert: Callable[[TablePage], "pd.DataFrame"]
) -> tuple["pd.DataFrame", bool]:
    """Converted a page at a time, since Python's own objects take ten times the memory."""
    import pandas as pd

    parts: list[pd.DataFrame] = []
    while True:
        page: TablePage = await connection.read(query)
        if page.rows or not parts:
            parts.append(convert(page))
        if not page.more:
            return pd.concat(parts, ignore_index=True), page.thinned
        query = replace(query, cursor=page.cursor)


def _plain(page: TablePage) -> "pd.DataFrame":
    import pandas as pd

    table = pd.DataFrame(list(page.rows), columns=list(page.columns))
    # A column must have one type on all pages, also where it is empty.
    loads = {name: object if kind is str else float for name, kind in LOAD_COLUMNS.items()}
    kinds: Row = {"step": "Int64", "pid": float, **loads}
    return table.astype({name: kind for name, kind in kinds.items() if name in table})


def _with_reported(page: TablePage) -> "pd.DataFrame":
    import pandas as pd

    table = _plain(page)
    reported = pd.DataFrame(json.loads(f"[{','.join(table['reported'])}]"), dtype=float)
    return pd.concat([table[["job", *HISTORY]], reported.add_prefix(_OWN)], axis="columns")


def _column_names(columns: Iterable[str], ours: tuple[str, ...]) -> dict[str, str]:
    """A reported name that is taken gets `reported_` before it, as often as that needs."""
    reported = [name.removeprefix(_OWN) for name in columns if name.startswith(_OWN)]
    taken, names = {*ours, *reported}, {}
    for name in reported:
        column = name
        while name in ours and column in taken:
            column = f"reported_{column}"
        names[_OWN + name] = column
    return names


def _flagged(table: "pd.DataFrame", thinned: bool, what: str) -> "pd.DataFrame":
    table.attrs["thinned"] = thinned
    if thinned:
        _log.warning("The older %s have been thinned, to keep the history under its limit.", what)
    return table


def frame(rows: Iterable[Mapping[str, Any] | Line], columns: tuple[str, ...]) -> "pd.DataFrame":
    import pandas as pd

    return _typed(pd.DataFrame(list(rows), columns=list(columns)), columns)


def _typed(table: "pd.DataFrame", columns: tuple[str, ...]) -> "pd.DataFrame":
    import pandas as pd

    table = table.reindex(columns=list(columns))
    if "rank" in columns:
        table["rank"] = table["rank"].where(table["rank"] != NO_RANK)
    for name in columns:
        if name == "time":
            table[name] = pd.to_datetime(table[name].astype(float), unit="s", utc=True)
        elif _TYPES.get(name) is int:  # More libraries understand int64, but it has no NA.
            table[name] = table[name].astype("Int64" if table[name].isna().any() else "int64")
        elif _TYPES.get(name) is float:
            table[name] = table[name].astype(float)
    return table
