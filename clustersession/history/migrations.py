"""Reads what earlier releases stored. All knowledge of earlier formats is in this file.

A stored session is never rewritten. `tests/stored` has a sample of each format.
"""

import json
import sqlite3
import struct
from typing import Any

# Results are pickles, which name the modules of the functions that rebuild them.
MOVED_MODULES = {
    "clustersession.wire.values": "clustersession.protocol.values",
    "clustersession.worker.reporting": "clustersession.rank.reporting",
}
_FRAME_HEADER_1 = struct.Struct("!2sHII")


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
