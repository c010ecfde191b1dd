"""Runs a cell inside a job's elastic loop, and shows what it printed and displayed there."""

import itertools
import re
import time
from collections.abc import Iterator
from typing import Any

from clustersession.client import blobs
from clustersession.client.connection import Connection
from clustersession.client.job import AsyncJob
from clustersession.client.logs import Line
from clustersession.client.screens import running_cell_number
from clustersession.client.transcript import Transcript
from clustersession.model.errors import BadInput, CellFailed
from clustersession.protocol import codec


async def run_live(connection: Connection, source: str) -> None:
    views = (await connection.snapshot()).running_jobs
    if not views:
        raise BadInput("No job is running, so there is no loop to run this in; leave out --live.")
    if len(views) > 1:
        raise BadInput("Several jobs run, so use `%cluster eval --job JOB` in place of --live.")
    outcomes = await AsyncJob(connection, views[0].id, views[0].name)._edit(source, True, None)
    transcript, now = Transcript(), time.time()
    for rank, (output, _) in enumerate(outcomes):
        pieces = blobs.unpickle(output, f"Rank {rank}'s output") or []
        transcript.add(Line(now, 0, 0, "", rank, *line) for line in _lines(pieces))
    transcript.close()
    if errors := {rank: error for rank, (_, error) in enumerate(outcomes) if error}:
        raise CellFailed({rank: _numbered(error) for rank, error in errors.items()})


def _numbered(traceback: str) -> str:
    """Its first frame is the cell's own, which the ranks know by another number."""
    own, number = re.search(r'"<eval \d+>"', traceback), running_cell_number()
    return traceback.replace(own[0], f'"<cell {number}>"') if own and number else traceback


def _lines(pieces: list[tuple[str, Any]]) -> Iterator[tuple[str, str]]:
    for stream, run in itertools.groupby(pieces, key=lambda piece: piece[0]):
        parts = (codec.to_line(part).decode() if stream == "shown" else part for _, part in run)
        for line in "".join(parts).removesuffix("\n").split("\n"):
            yield stream, line.rpartition("\r")[2]
