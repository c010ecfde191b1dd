"""Sends a cell to the ranks, and follows it."""

import asyncio
import secrets
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from clustersession.client import blobs
from clustersession.client.background_loop import on_callers_thread
from clustersession.client.connection import Connection
from clustersession.client.job import AsyncJob
from clustersession.client.logs import Line, lines_of
from clustersession.client.runtimes import JobRequest
from clustersession.client.screens import kernel_shell, running_cell_number
from clustersession.client.transcript import Transcript
from clustersession.client.waiting import Wait
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import BadInput, CellFailed, ClusterError, JobFailed
from clustersession.protocol.requests import Discard
from clustersession.runtimes.cells.messages import (
    AnswerCell,
    Cell,
    CellPage,
    CellRequest,
    CellsView,
    CellView,
    Finished,
    FollowCell,
    HaltCell,
    RunCell,
)

_SHUTDOWN_SECONDS = 0.5  # from Jupyter's interrupt to its request to restart
_HALT_SECONDS = 20.0


class CellRun:
    def __init__(self, connection: Connection, id: str | None) -> None:
        """Without an id, it is the session's latest cell."""
        self._connection, self._id = connection, id
        self._transcript, self._wait = Transcript(), Wait("the ranks", None)
        self._cursor: int | None = None
        self._debugged: int | None = None  # the rank whose prompt was the last
        self._unfinished: list[Line] = []
        self._over = self._halted = False
        self.view = CellView(0)

    async def run(self, cell: Cell) -> None:
        """Follow the cell to its end, or until it is a background job. Interrupts reach the
        ranks.
        """
        assert self._id is not None
        try:
            await self._ask(RunCell(self._id, cell))
            await self.follow(until_job=cell.kind == "background")
        except asyncio.CancelledError:
            if not await _kernel_is_ending():
                with log_and_ignore(ClusterError, asyncio.TimeoutError):
                    await asyncio.wait_for(self.halt(), _HALT_SECONDS)
            raise

    async def follow(self, until_job: bool = False) -> None:
        try:
            while not self._over and not (until_job and self.view.job):
                await self._ask(await self._answer() or FollowCell(self._id, self._cursor))
        finally:
            self._transcript.close()

    async def catch_up(self) -> None:
        """Show its output so far."""
        while await self._ask(FollowCell(self._id, self._cursor)):
            pass
        self._transcript.add(self._unfinished)
        self._transcript.close()

    async def halt(self) -> None:
        assert self._id is not None
        self._halted = True
        await self._ask(HaltCell(self._id))
        await self.follow()

    def job(self) -> AsyncJob:
        self.raise_if_failed()
        assert self.view.job is not None
        return AsyncJob(self._connection, self.view.job, f"cell {self.view.number}")

    def raise_if_failed(self) -> None:
        view = self.view
        if view.refusal:
            raise BadInput(view.refusal)
        if view.errors:
            raise CellFailed(view.errors)
        if view.interrupted and not view.job:
            raise ClusterError(f"Cell {view.number} was interrupted.")

    async def check(self) -> None:
        self.raise_if_failed()
        if self.view.job:
            await self._results_of(self.job())

    async def values(self) -> list[Any]:
        self.raise_if_failed()
        if self.view.job:
            return await self._results_of(self.job())
        if self.view.results is None:
            raise ClusterError("The cell has run, but its values were lost with the controller.")
        return [await self._value(result) for result in self.view.results]

    async def _ask(self, request: CellRequest) -> bool:
        """Whether there is more output to fetch at once."""
        page: CellPage = await self._wait.despite_outages(lambda: self._connection.read(request))
        self._id, self.view = page.id, page.view
        self._wait.because(page.view.reason)
        if isinstance(request, RunCell | FollowCell):
            self._cursor, self._over = page.output.cursor, page.view.ended and not page.output.more
            self._unfinished = list(lines_of(page.output.unfinished))
            if page.output.chunks or not self._over:
                self._transcript.ranks = page.view.ranks
                self._transcript.add(lines_of(page.output.chunks))
                self._transcript.update(self._unfinished)
        if page.output.more:
            self.view = replace(self.view, prompts={})  # what led to them comes first
        return page.output.more

    async def _answer(self) -> AnswerCell | None:
        prompts, debugged = self.view.prompts, self._debugged
        if not prompts or self._id is None or self._halted:
            return None
        self._debugged = rank = debugged if debugged in prompts else min(prompts)
        self._transcript.flush()
        text = await on_callers_thread(lambda: _input(f"[{rank}] {prompts[rank].text}"))
        return AnswerCell(self._id, rank, prompts[rank].number, text)

    async def _value(self, result: Finished) -> Any:
        what = "The cell has run, but its value"
        if result.blob is None:
            return None if result.value is None else blobs.unpickle(result.value, what)
        try:
            return await blobs.fetch(self._connection, result.blob, what)
        finally:
            await self._connection.read(Discard(result.blob))

    async def _results_of(self, job: AsyncJob) -> list[Any]:
        try:
            return await job.wait()
        except JobFailed as failure:
            cause = failure.diagnosis
            if cause.rank is None:
                raise
            raised = cause.kind in ("exception", "import_error")
            raise CellFailed({cause.rank: cause.evidence if raised else str(cause)}) from None


async def run_cell(connection: Connection, cell: Cell) -> CellRun:
    run = CellRun(connection, secrets.token_hex(8))
    await run.run(replace(cell, shown_number=running_cell_number()))
    return run


def check_job(job: JobRequest) -> None:
    raise BadInput("The cells runtime runs no scripts; use execute() or `%%cluster`.")


async def current_view(connection: Connection) -> CellsView:
    view = (await connection.snapshot()).details.get(CellsView.runtime)
    return view if isinstance(view, CellsView) else CellsView()


async def latest_work(connection: Connection) -> CellRun | None:
    """The latest cell, unless a script is running, or is newer."""
    if not (await current_view(connection)).is_latest:
        return None
    try:
        page: CellPage = await connection.read(FollowCell(None))
    except BadInput:  # there were only pushes and pulls
        return None
    is_newest = (page.view.job or page.view.jobs_before) >= len((await connection.snapshot()).jobs)
    return CellRun(connection, page.id) if is_newest else None


async def halt_running(connection: Connection) -> int | None:
    """Interrupt the cell that runs outside any job, if there is one, and say which."""
    if (await current_view(connection)).running is None:
        return None
    page: CellPage = await connection.read(FollowCell(None))
    await connection.read(HaltCell(page.id))
    while not page.view.ended:
        page = await connection.read(FollowCell(page.id, page.output.cursor))
    return page.view.number


def packed_for_push(
    connection: Connection, values: Mapping[str, object]
) -> AbstractContextManager[str]:
    """A file with the values."""
    from clustersession.client import pickling

    parts = {f"`{name}`": value for name, value in values.items()}
    return pickling.pack(dict(values), "The values", parts).in_file(connection.folder.path)


def _input(prompt: str) -> str | None:
    try:
        return input(prompt)
    except (EOFError, OSError, NotImplementedError):  # nobody can be asked
        return None


async def _kernel_is_ending() -> bool:
    """Jupyter interrupts a kernel before it restarts it, and that is not meant for the ranks."""
    shell, deadline = kernel_shell(), time.monotonic() + _SHUTDOWN_SECONDS
    while shell and not shell.exit_now and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    return bool(shell and shell.exit_now)
