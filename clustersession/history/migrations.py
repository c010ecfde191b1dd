"""Reads what earlier releases stored. All knowledge of earlier formats is in this file.

A stored session is never rewritten. `tests/stored` has a sample of each format.
"""

import json
import sqlite3
import struct
from typing import Any

from clustersession.model.trends import Point, Spread

# Results are pickles, which name the modules of the functions that rebuild them.
MOVED_MODULES = {
    "clustersession.wire.values": "clustersession.protocol.values",
    "clustersession.worker.reporting": "clustersession.rank.reporting",
}
_FRAME_HEADER_1 = struct.Struct("!2sHII")


def table(database: sqlite3.Connection, name: str) -> str:
    """What to select from. Format 1 knew a job's nodes only by their lines and load samples."""
    if name != "job_nodes" or database.execute("PRAGMA user_version").fetchone()[0] != 1:
        return name
    return (
        "(SELECT ROW_NUMBER() OVER (ORDER BY job, node) AS id, job, node, "
        "NULL AS host, NULL AS cpus, NULL AS gpus "
        "FROM (SELECT job, node FROM chunks UNION SELECT job, node FROM metrics))"
    )


def job_specs(database: sqlite3.Connection) -> dict[int, Any]:
    """Each job's spec, as JSON in the present format."""
    if database.execute("PRAGMA user_version").fetchone()[0] == 1:
        return _job_specs_of_format_1(database)
    return {job: json.loads(spec) for job, spec in database.execute("SELECT id, spec FROM jobs")}


def _job_specs_of_format_1(database: sqlite3.Connection) -> dict[int, Any]:
    """Format 1 kept them in the scheduler's state, and gave a cell's job the ddp runtime."""
    specs = {}
    for (frame,) in database.execute("SELECT frame FROM state"):
        size = _FRAME_HEADER_1.unpack_from(frame)[2]
        state, _ = json.loads(frame[_FRAME_HEADER_1.size :][:size])
        for job in state["jobs"]:
            specs[job["id"]] = {**job["spec"], "runtime": "cells"} if job["cell"] else job["spec"]
    return specs


def curves(database: sqlite3.Connection, job: int) -> dict[str, list[Point]] | None:
    """A job's points by name, or None if the history has the present table of curves.

    Format 1 had a row for each second, with every value's mean over that second.
    """
    if database.execute("PRAGMA user_version").fetchone()[0] != 1:
        return None
    found: dict[str, list[Point]] = {}
    for (text,) in database.execute("SELECT point FROM trends WHERE job = ? ORDER BY time", (job,)):
        row = json.loads(text)
        not_finite = row.get("not_finite", ())
        for name in {*row["spreads"], *not_finite} - {"reported:total_steps"}:
            figures = _figures_of_format_1(row["spreads"].get(name))
            point = Point(row["time"], row["step"], 1, *figures[:3], name in not_finite, figures[3])
            found.setdefault(name, []).append(point)
    return found


def _figures_of_format_1(old: Any) -> tuple[Any, Any, Any, Spread | None]:
    if old is None:
        return None, None, None, None
    ranks = {int(rank): value for rank, value in old["ranks"].items()}
    values = [old["low"], old["high"], *ranks.values()]
    spread = Spread(old["count"], old["low"], old["median"], old["high"], ranks)
    return spread.median, min(values), max(values), spread
