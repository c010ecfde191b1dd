"""Tables as DataFrames. pandas is imported only when one is made."""

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from clustersession.client.connection import Connection
from clustersession.client.logs import Line
from clustersession.model.checkup import NodeReport
from clustersession.model.orders import NO_RANK
from clustersession.model.snapshot import Snapshot
from clustersession.wire.requests import ReadTable, TablePage

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]

NODES = ("node", "state", "host", "address", "cpus", "gpus", "pid", "restarts", "detail")
_LOAD = ("cpu_percent", "rss_bytes", "gpu_percent", "gpu_memory_bytes", "gpu_memory_scope")
RANKS = ("job", "attempt", "rank", "node", "pid", "state", "step", "warm", *_LOAD, "role")
_SPLIT = ("data_seconds", "compute_seconds", "wait_seconds")
METRICS = ("time", "job", "attempt", "node", "rank", *_LOAD, "role", "pid")
EVENTS = ("time", "kind", "node", "message", "job")
HISTORY = ("time", "attempt", "step", "rank", "world_size")
_WHOLE = {*RANKS[:3], "pid", "step", "cpus", "gpus", "world_size", "rss_bytes", "gpu_memory_bytes"}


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

    table = frame(map(asdict, snapshot.nodes), (*NODES, *["hourly_price"] * bool(snapshot.cost)))
    left = [node.ends_at and max(0, round(node.ends_at - time.time())) for node in snapshot.nodes]
    return table.assign(time_left=pd.to_timedelta(pd.Series(left, dtype=float), unit="s"))


def checkup(reports: Iterable[NodeReport]) -> "pd.DataFrame":
    import pandas as pd

    rows = []
    for row in map(asdict, reports):
        seen = row.pop("surroundings") or {}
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


def history(rows: list[Row]) -> "pd.DataFrame":
    import pandas as pd

    rows = sorted(rows, key=lambda row: row["time"])
    reported = pd.DataFrame([json.loads(row["reported"]) for row in rows], dtype=float)
    reported = reported.rename(columns={name: f"reported_{name}" for name in HISTORY})
    return pd.concat([frame(rows, HISTORY), reported], axis="columns")


def frame(rows: Iterable[Mapping[str, Any] | Line], columns: tuple[str, ...]) -> "pd.DataFrame":
    import pandas as pd

    table = pd.DataFrame(list(rows), columns=list(columns))
    if "rank" in columns:
        table["rank"] = table["rank"].where(table["rank"] != NO_RANK)
    for name in columns:
        if name == "time":
            table[name] = pd.to_datetime(table[name].astype(float), unit="s", utc=True)
        elif name in _WHOLE:  # plain integers where it can, which more libraries understand
            table[name] = table[name].astype("Int64" if table[name].isna().any() else "int64")
        elif name.endswith(("_percent", "_seconds")):
            table[name] = table[name].astype(float)
    return table
