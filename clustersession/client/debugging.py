"""A pdb prompt here, for a rank that is stopped at a breakpoint."""

import functools
import time

from clustersession.client.background_loop import on_callers_thread
from clustersession.client.connection import Connection
from clustersession.client.waiting import Wait
from clustersession.model.commands import AnswerPrompt
from clustersession.model.errors import BadInput
from clustersession.model.snapshot import ENDED, JobView, Snapshot, StoppedRank
from clustersession.model.words import printable, ranks_in_words
from clustersession.protocol.requests import ReadJobSpecs

_PEER_SECONDS = 5.0  # for a rank to reach a breakpoint, once another has


async def find_stop(connection: Connection, job: int, rank: int | None, wait: Wait) -> StoppedRank:
    """A job whose code may have a breakpoint is given the time to get there."""
    program = (await wait.ask(connection.read(ReadJobSpecs()))).specs[job].program
    may_stop = program.has_breakpoint or program.kind in ("argv", "cell")
    give_up = None

    def obstacle(snapshot: Snapshot) -> str | None:
        nonlocal give_up
        view = snapshot.jobs[job - 1]
        if _stop_of(view, rank):
            return None
        if view.state in ENDED:
            raise BadInput(f"Job {job} has ended ({view.state}), so no rank is at a breakpoint.")
        if not (view.breakpoints or may_stop):
            raise BadInput(f"No rank of job {job} is stopped, and its code has no breakpoint().")
        if view.breakpoints and time.monotonic() > (
            give_up := give_up or time.monotonic() + _PEER_SECONDS
        ):
            others = ranks_in_words([stop.rank for stop in view.breakpoints])
            raise BadInput(f"Rank {rank} of job {job} is not at a breakpoint, only {others}.")
        return "No rank is at a breakpoint yet."

    found = _stop_of((await wait.until(connection, obstacle)).jobs[job - 1], rank)
    assert found is not None
    return found


async def converse(connection: Connection, job: int, stop: StoppedRank) -> bool:
    """Prompt until the rank goes on. False if the user leaves it stopped."""
    heading = f"Rank {stop.rank} of job {job} is stopped on {stop.node}.\n"
    # Only the first prompt of a stop says where it is.
    heading += "" if "\n> " in f"\n{stop.output}" else f"> {stop.file}({stop.line})\n"
    current: StoppedRank | None = stop
    line = ""
    while current:
        if current.prompt:
            ask = functools.partial(_ask, heading + current.output, current.prompt)
            if (typed := await on_callers_thread(ask)) is None:
                await _say(f"\nRank {stop.rank} stays stopped, until `debug` or `resume`.")
                return False
            heading, line = "", typed
            try:
                await connection.submit(AnswerPrompt(job, current.number, line))
            except BadInput as error:
                await _say(str(error))
        current = _stop_of(await after(connection, job, [current]), stop.rank)
    if line.strip() in ("q", "quit", "exit"):
        await _say(f"Rank {stop.rank} goes on, and passes later breakpoints. `cancel` ends a job.")
    if others := (await connection.snapshot()).jobs[job - 1].breakpoints:
        ranks = ranks_in_words([other.rank for other in others])
        await _say(f"Now stopped: {ranks}. `debug` opens a prompt, and `resume` lets all go on.")
    return True


async def after(
    connection: Connection, job: int, stops: list[StoppedRank], wait: Wait | None = None
) -> JobView:
    """The job, once each of these ranks has a new prompt or has gone on."""
    numbers = {stop.number for stop in stops}

    def obstacle(snapshot: Snapshot) -> str | None:
        busy = [stop for stop in snapshot.jobs[job - 1].breakpoints if stop.number in numbers]
        return f"Rank {busy[0].rank} is busy, or waits for another rank." if busy else None

    return (await (wait or Wait("the debugger", None)).until(connection, obstacle)).jobs[job - 1]


def _stop_of(view: JobView, rank: int | None) -> StoppedRank | None:
    """Without a rank, the lowest that is ready for a command."""
    stops = [stop for stop in view.breakpoints if rank in (None, stop.rank)]
    return min(stops, key=lambda stop: not stop.prompt, default=None)


def _ask(output: str, prompt: str) -> str | None:
    print(printable(output), end="", flush=True)
    try:
        return input(printable(prompt))
    except (EOFError, OSError, NotImplementedError):  # the last is a kernel's, without a keyboard
        return None


async def _say(message: str) -> None:
    await on_callers_thread(lambda: print(message, flush=True))
