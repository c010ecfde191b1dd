"""Asks live ranks for a profile, and puts their recordings together."""

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from clustersession.client import blobs, traces
from clustersession.client.connection import Connection
from clustersession.client.waiting import Wait
from clustersession.host.folders import make_folders
from clustersession.model.commands import TakeProfile
from clustersession.model.debugging import Recording, profile_blob
from clustersession.model.errors import BadInput, ClusterError
from clustersession.model.snapshot import ENDED, RankView, Snapshot
from clustersession.model.words import printable, ranks_in_words
from clustersession.protocol import frames
from clustersession.protocol.requests import Discard

if TYPE_CHECKING:
    import pandas as pd

_POLL_SECONDS = 0.1
_ROWS_SHOWN, _RANKS_SHOWN = 8, 8
_log = logging.getLogger("clustersession")


class JobProfile:
    """What `Job.profile` has recorded.

    Its `trace` is the path of one JSON file with every rank's timeline, which Perfetto opens.
    """

    def __init__(self, rows: list[traces.Row], trace: Path) -> None:
        self.rows, self.trace = rows, trace

    @functools.cached_property
    def table(self) -> "pd.DataFrame":
        """A row for each rank and operator, with each rank's costliest first."""
        import pandas as pd

        return pd.DataFrame(self.rows, columns=list(traces.COLUMNS))

    def __repr__(self) -> str:
        by_rank: dict[int, list[traces.Row]] = {}
        for row in self.rows:
            by_rank.setdefault(row["rank"], []).append(row)
        lines = ["rank  percent    self ms   calls  device  name"]
        for rows in list(by_rank.values())[:_RANKS_SHOWN]:
            layout = "{rank:4} {percent:8.1f} {self_ms:10.2f} {calls:7}  {device:6}  {name:.70}"
            lines += (printable(layout.format(**row)) for row in rows[:_ROWS_SHOWN])
        if len(by_rank) > _RANKS_SHOWN:
            lines.append(f"and {ranks_in_words(list(by_rank)[_RANKS_SHOWN:])}")
        return "\n".join([*lines, f"The trace is {self.trace}; open it in Perfetto."])


async def take(
    connection: Connection,
    job: int,
    steps: int,
    ranks: tuple[int, ...] | None,
    path: Path | None,
    wait: Wait,
) -> JobProfile:
    live = await _live_ranks(connection, job, wait)
    chosen = ranks or tuple(live)
    if path and not os.access(path if path.is_dir() else path.parent, os.W_OK):
        raise BadInput(
            f"Cannot write the trace to {path}, since there is no such folder to write in."
        )
    number = (await wait.submit(connection, TakeProfile(job, steps, chosen))).answer
    if path is None:
        make_folders(path := connection.folder.path / "profiles")
    trace = path / f"{connection.name}-job-{job}-profile-{number}.json" if path.is_dir() else path
    rows: list[traces.Row] = []
    failures: dict[str, list[int]] = {}
    with _written_whole(trace) as file:
        merged = traces.MergedTrace(file)
        for rank in chosen:
            async with wait.deadline():
                recording = await _recording(
                    connection, live.get(rank), profile_blob(job, number, rank), wait
                )
            if recording.error:
                failures.setdefault(recording.error.rstrip("."), []).append(rank)
            else:
                rows += await asyncio.to_thread(merged.add, rank, live[rank].node, recording)
        merged.close()
        lacking = " ".join(
            f"Job {job} has no profile of {ranks_in_words(whose)}, since {printable(why)}."
            for why, whose in failures.items()
        )
        if not rows:
            raise ClusterError(lacking)
    if lacking:
        _log.warning(lacking)
    return JobProfile(rows, trace)


async def _live_ranks(connection: Connection, job: int, wait: Wait) -> dict[int, RankView]:
    """A job that is starting or recovering is given the time to do so."""

    def own(snapshot: Snapshot) -> dict[int, RankView]:
        return {rank.rank: rank for rank in reversed(snapshot.ranks) if rank.job == job}

    def obstacle(snapshot: Snapshot) -> str | None:
        view, ranks = snapshot.jobs[job - 1], own(snapshot)
        if view.state in ENDED:
            raise BadInput(f"Job {job} has ended ({view.state}), so it cannot be profiled.")
        are_all = view.step is not None or len(ranks) >= (view.wanted_ranks or 1)
        if view.state == "paused" or (view.state == "running" and ranks and are_all):
            return None
        return view.reason or "Its ranks are starting."

    return dict(sorted(own(await wait.until(connection, obstacle)).items()))


async def _recording(
    connection: Connection, rank: RankView | None, blob: str, wait: Wait
) -> Recording:
    async def look() -> Recording | None:
        """The snapshot is read first, so that a recording that came with the end is not missed."""
        snapshot = await connection.snapshot()
        if (data := await blobs.read(connection, blob)) is not None:
            if snapshot.state != "stopped":
                await connection.read(Discard(blob))
            recording: Recording = frames.unpack(Recording, data)
            return recording
        if not rank or not any(
            (r.job, r.node, r.pid) == (rank.job, rank.node, rank.pid) for r in snapshot.ranks
        ):
            return Recording(error="it ended or restarted meanwhile")
        wait.because(
            snapshot.jobs[rank.job - 1].reason
            or f"Rank {rank.rank} needs more steps, which end at optimizer.step() or report(step)."
        )
        return None

    while (found := await wait.despite_outages(look)) is None:
        await asyncio.sleep(_POLL_SECONDS)
    return found


@contextlib.contextmanager
def _written_whole(path: Path) -> Iterator[TextIO]:
    draft = path.with_name(f".{path.name}.part")
    try:
        with draft.open("w", encoding="utf-8") as file:
            yield file
        draft.replace(path)
    except OSError as error:
        if isinstance(error, ClusterError):  # a Timeout is one too
            raise
        raise ClusterError(f"Cannot write the trace to {path}: {error.strerror}.") from None
    finally:
        draft.unlink(missing_ok=True)
