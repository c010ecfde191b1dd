"""A job, for async code."""

import asyncio
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clustersession.client import blobs, dashboards, debugging, floods, profiling, tables
from clustersession.client.connection import Connection
from clustersession.client.latest import latest_snapshot
from clustersession.client.logs import LogReader, Nodes, Pattern, Ranks, rank_numbers
from clustersession.client.waiting import Wait
from clustersession.diagnosis.stacks import Stacks, merge
from clustersession.model import checks
from clustersession.model.commands import AnswerPrompt, Cancel, Evaluate, InterruptEdit, Pause
from clustersession.model.debug import log_and_ignore
from clustersession.model.debugging import MOST_PROFILED_STEPS
from clustersession.model.durations import Duration
from clustersession.model.errors import (
    BadInput,
    CellFailed,
    ClusterError,
    JobCancelled,
    JobFailed,
    Overtaken,
    Unreachable,
)
from clustersession.model.records import edit_blob
from clustersession.model.snapshot import ENDED, Diagnosis, JobState, JobView, Snapshot, StoppedRank
from clustersession.model.words import printable
from clustersession.protocol.requests import TakeStacks, Watch

if TYPE_CHECKING:
    import pandas as pd
    from ipywidgets import DOMWidget

LOG_POLL_SECONDS = 0.05
GLANCE_WHILE_WAITING = Watch(seconds=1)  # answered at once, and may bring a login's prompt
_LOOP_SECONDS = 60.0  # for a script that has just started to reach its loop
_log = logging.getLogger("clustersession")


class AsyncJob:
    """One run of a program on a session's nodes."""

    def __init__(self, connection: Connection, id: int, name: str) -> None:
        self._connection = connection
        self._warned = ""
        self._alarmed: tuple[str, int | None] | None = None
        self.id, self.name = id, name

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.name!r} of session {self._connection.name!r}: {self.state}>"

    @property
    def state(self) -> JobState:
        """Its state, as text.

        That is pending, running, recovering, waiting or paused, and in the end succeeded, failed or
        cancelled.
        """
        return view.state if (view := self._latest_view()) else "pending"

    @property
    def attempt(self) -> int:
        """The number of its present attempt: 0 while it is pending, then 1, 2 and so on."""
        return view.attempt if (view := self._latest_view()) else 0

    @property
    def step(self) -> int | None:
        """The latest step that it reported, or None."""
        return view.step if (view := self._latest_view()) else None

    def dashboard(self) -> "DOMWidget":
        """Return a widget with live charts, logs and controls.

        Displaying this object in a notebook shows one too.
        """
        return dashboards.dashboard(self._connection, self.id)

    def _repr_mimebundle_(self, **_: object) -> Any:
        return dashboards.displayed(self._connection, self.id)

    async def wait(self, timeout: Duration | None = None) -> list[Any]:
        """Wait for the job's end, and return each rank's result. For a script, each is None.

        Args:
            timeout: How long to wait before `Timeout` is raised. By default there is no limit.

        Raises:
            JobFailed: It failed. The error's `diagnosis` has the first cause.
            JobCancelled: It was cancelled, or its session was stopped.
        """

        def obstacle(snapshot: Snapshot) -> str | None:
            view = self._within(snapshot)
            return None if view.state in ENDED else view.reason

        wait = Wait(f"job {self.id} to end", timeout)
        view = self._within(await wait.until(self._connection, obstacle))
        self._raise_unless_succeeded(view)
        return [
            await blobs.fetch(self._connection, blob, f"Rank {rank}'s result") if blob else None
            for rank, blob in enumerate(view.results)
        ]

    async def wait_for(
        self, step: int | None = None, log: Pattern | None = None, timeout: Duration | None = None
    ) -> None:
        """Wait until the job reports a step or prints a line, and raise if it ends first.

        Args:
            step: Wait until this step, or a later one, is reported.
            log: Wait until a line matches this regular expression, in place of a step.
            timeout: How long to wait before `Timeout` is raised. By default there is no limit.
        """
        if (step is None) == (log is None):
            raise BadInput("wait_for needs either step= or log=.")
        if log is not None:
            await self._wait_for_line(log, timeout)
            return
        wanted = checks.whole_number(step, "step", 0)

        def obstacle(snapshot: Snapshot) -> str | None:
            view = self._within(snapshot)
            if view.step is not None and view.step >= wanted:
                return None
            self._raise_if_ended(view, f"reporting step {wanted}")
            return view.reason

        await Wait(f"step {wanted} of job {self.id}", timeout).until(
            self._connection, obstacle, wanted, self.id
        )

    async def cancel(self, *, wait: bool = True, timeout: Duration | None = None) -> None:
        """End the job. An elastic loop with a checkpoint folder writes a last checkpoint.

        Args:
            wait: Whether to wait until it is done.
            timeout: How long to wait before `Timeout` is raised. By default there is no limit.
        """
        waiting = Wait(f"job {self.id} to stop", timeout)
        await waiting.submit(self._connection, Cancel(self.id))
        if wait:
            await waiting.until(
                self._connection,
                lambda s: None if self._within(s).state in ENDED else "Its ranks are ending.",
            )

    async def why(self) -> Diagnosis | None:
        """Return what holds the job up now, or else the cause of its latest failure.

        That can be a failure that it recovered from. A healthy job gives None.
        """
        return (await self._view()).why

    async def stacks(self) -> Stacks:
        """Return the Python stack of every rank's main thread, with equal ones merged.

        The result is text, and each of its `groups` has `ranks` and `frames`.
        """
        if (state := (await self._view()).state) in ENDED:
            raise BadInput(f"Job {self.id} has no stacks, since it has ended ({state}).")
        taken = (await self._connection.read(TakeStacks(self.id))).stacks
        return merge(taken) if taken else Stacks(f"Job {self.id} has no rank just now.")

    async def pause(self, timeout: Duration | None = None) -> None:
        """Hold every rank of an elastic loop between the same two steps.

        Args:
            timeout: How long to wait before `Timeout` is raised. By default there is no limit.
        """
        await self._set_paused(True, Wait(f"job {self.id} to pause", timeout))

    async def resume(self, timeout: Duration | None = None) -> None:
        """Let a paused loop go on, and every rank that is stopped at a breakpoint.

        Args:
            timeout: How long to wait before `Timeout` is raised. By default there is no limit.
        """
        wait = Wait(f"job {self.id} to go on", timeout)
        if stops := (await wait.ask(self._view())).breakpoints:
            await wait.submit(self._connection, Pause(self.id, False))
            await debugging.after(self._connection, self.id, [s for s in stops if s.prompt], wait)
        else:
            await self._set_paused(False, wait)

    async def debug(self, rank: int | None = None, *, timeout: Duration | None = None) -> None:
        """Open a pdb prompt on a rank that is at a `breakpoint()`, and return when it goes on.

        An interrupt, or the end of the input, leaves the rank stopped.

        Args:
            rank: The default is the lowest that is stopped.
            timeout: How long to wait for a rank to stop before `Timeout` is raised. By default
                there is no limit.
        """
        number = checks.optional_number(rank, "rank", 0)
        wait = Wait(f"job {self.id} to reach a breakpoint", timeout)
        stop = await debugging.find_stop(self._connection, self.id, number, wait)
        await debugging.converse(self._connection, self.id, stop)

    async def profile(
        self,
        steps: int = 5,
        ranks: Ranks = None,
        *,
        path: checks.PathLike | None = None,
        timeout: Duration | None = None,
    ) -> profiling.JobProfile:
        """Record torch.profiler on the live ranks, and return a `table` and one merged `trace`.

        Args:
            steps: How many steps to record, up to 100. A step ends at `optimizer.step()` or, in a
                script without an optimizer, at `report(step)`.
            ranks: Only this rank, or these. By default all are recorded.
            path: The trace's file or folder. By default it goes into the session's folder.
            timeout: How long to wait before `Timeout` is raised. By default there is no limit.
        """
        count = checks.whole_number(steps, "steps", 1, MOST_PROFILED_STEPS)
        if (numbers := rank_numbers(ranks)) == ():
            raise BadInput("ranks is empty; leave it out to profile all.")
        chosen = numbers and tuple(sorted(set(numbers)))
        where = None if path is None else Path(path).expanduser().absolute()
        wait = Wait(f"a profile of job {self.id}", timeout)
        return await profiling.take(self._connection, self.id, count, chosen, where, wait)

    async def eval(self, code: str, timeout: Duration | None = None) -> list[Any]:
        """Run code on an elastic loop's ranks between two steps, and return their values.

        Afterwards rank 0's model, optimizer, scheduler and `state` are copied to all ranks.

        Args:
            code: Python source. It sees the variables of the scope that began the loop, and a
                rank's value is that of its last expression.
            timeout: How long to wait before `Timeout` is raised. The code still runs after that.

        Raises:
            CellFailed: The code raised on some rank. The job goes on.
        """
        if not isinstance(code, str):
            raise BadInput(f"eval takes Python source as a string, not a {type(code).__name__}.")
        outcomes = await self._edit(code, False, timeout)
        if errors := {rank: error for rank, (_, error) in enumerate(outcomes) if error}:
            raise CellFailed(errors)
        return [
            blobs.unpickle(value, f"Rank {rank}'s value")
            for rank, (value, _) in enumerate(outcomes)
        ]

    async def logs(
        self,
        *,
        rank: Ranks = None,
        node: Nodes = None,
        grep: Pattern | None = None,
        tail: int | None = None,
        role: str | None = None,
        fold: bool = False,
    ) -> "pd.DataFrame":
        """Return a table of the job's output, with a row for each line.

        Args:
            rank: Only the lines of this rank, or of these ranks.
            node: Only the lines of this node, or of these nodes.
            grep: Only the lines that match this regular expression.
            tail: Only this many of the last lines that pass the other filters.
            role: Only the lines of a role such as "ps", of one process such as "ps/0", or of a Ray
                task.
            fold: Whether a flood of one message becomes one row.
        """
        lines = await LogReader(self._connection, self.id, rank, node, grep, role).read_all(tail)
        return tables.logs(floods.folded(lines) if fold else lines)

    async def history(self) -> "pd.DataFrame":
        """Return a table of what the ranks reported. Very old rows are thinned."""
        return await tables.history(self._connection, self.id)

    async def _answer_prompt(self, stop: StoppedRank, line: str) -> None:
        await self._connection.submit(AnswerPrompt(self.id, stop.number, line))

    def _latest_view(self) -> JobView | None:
        """None if the latest snapshot is older than the job."""
        jobs = latest_snapshot(self._connection).jobs
        return jobs[self.id - 1] if self.id <= len(jobs) else None

    async def _view(self) -> JobView:
        return (await self._connection.snapshot()).jobs[self.id - 1]

    def _within(self, snapshot: Snapshot) -> JobView:
        view = snapshot.jobs[self.id - 1]
        alarm = view.alarm if view.state not in ENDED else None
        if view.warning not in ("", self._warned):
            _log.warning(printable(view.warning))
        if alarm and (alarm.kind, alarm.rank) != self._alarmed:
            _log.warning(printable(alarm.summary))
        self._warned, self._alarmed = view.warning, (alarm.kind, alarm.rank) if alarm else None
        return view

    def _raise_unless_succeeded(self, view: JobView) -> None:
        if view.state == "cancelled":
            raise JobCancelled(f"Job {self.id} ({self.name}) was cancelled.")
        if view.state == "failed" and view.diagnosis:
            raise JobFailed(view.diagnosis)

    def _raise_if_ended(self, view: JobView, without: str) -> None:
        self._raise_unless_succeeded(view)
        if view.state == "succeeded":
            raise ClusterError(f"Job {self.id} ({self.name}) finished without {without}.")

    async def _wait_for_line(self, pattern: Pattern, timeout: Duration | None) -> None:
        reader = LogReader(self._connection, self.id, grep=pattern)
        wait = Wait(f"a line of job {self.id} that matches {pattern!r}", timeout)

        async def look() -> JobView | None:
            """None once the line is found. The view is read first, so that no last line is
            missed.
            """
            view = self._within(await self._connection.snapshot(GLANCE_WHILE_WAITING))
            return None if await reader.finds_any() else view

        with log_and_ignore(Unreachable):  # it looks once even with a timeout of 0
            if await wait.ask(reader.read_page()) or reader.unfinished:
                return
        async with wait.deadline():
            while view := await wait.despite_outages(look):
                self._raise_if_ended(view, f"printing a line that matches {pattern!r}")
                wait.because(view.reason)
                await asyncio.sleep(LOG_POLL_SECONDS)

    async def _reach_loop(self, wait: Wait) -> None:
        """Give a job that has only just started the time to show that it has an elastic loop."""
        give_up = time.monotonic() + _LOOP_SECONDS

        def obstacle(snapshot: Snapshot) -> str | None:
            view = self._within(snapshot)
            known = view.elastic or view.step is not None or view.state in ENDED
            return None if known or time.monotonic() > give_up else "It has not reached a loop yet."

        await wait.until(self._connection, obstacle)

    async def _set_paused(self, paused: bool, wait: Wait) -> None:
        await self._reach_loop(wait)
        await wait.submit(self._connection, Pause(self.id, paused))

        def obstacle(snapshot: Snapshot) -> str | None:
            view = self._within(snapshot)
            if view.pause_wanted != paused:
                raise Overtaken(f"Job {self.id} was {'resumed' if paused else 'paused'} meanwhile.")
            if (view.state == "paused") == paused or view.breakpoints:
                return None
            self._raise_if_ended(view, "pausing")
            return view.reason

        await wait.until(self._connection, obstacle)

    async def _edit(
        self, code: str, shows: bool, timeout: Duration | None
    ) -> list[tuple[bytes, str]]:
        """Each rank's pickled value or output, and its traceback."""
        wait = Wait(f"job {self.id} to run the code, which stays queued until it has", timeout)
        await self._reach_loop(wait)
        edit = (await wait.submit(self._connection, Evaluate(self.id, code, shows))).answer

        def obstacle(snapshot: Snapshot) -> str | None:
            view = self._within(snapshot)
            if view.edit >= edit:
                return None
            self._raise_if_ended(view, "running the code")
            return view.reason

        try:
            await wait.until(self._connection, obstacle)
        except asyncio.CancelledError:
            with log_and_ignore(ClusterError):
                await self._connection.submit(InterruptEdit(self.id, edit))
            raise
        blob, what = edit_blob(self.id, edit), "The code has run, but its value"
        outcomes: list[tuple[bytes, str]] = await blobs.fetch(self._connection, blob, what)
        return outcomes
