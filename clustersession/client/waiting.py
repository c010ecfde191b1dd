"""Waits with a deadline, and with a reason that the user sees when they take long."""

import asyncio
import contextlib
import functools
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from clustersession.client.connection import Connection
from clustersession.model.commands import Command
from clustersession.model.debug import log_and_ignore
from clustersession.model.durations import Duration, seconds
from clustersession.model.errors import Timeout, Unreachable
from clustersession.model.orders import NO_JOB
from clustersession.model.snapshot import Snapshot
from clustersession.model.words import printable
from clustersession.protocol.requests import Accepted, Watch

T = TypeVar("T")
_QUIET_SECONDS = 2.0
_LEAST_SECONDS = 2.0  # for one request, so that a timeout of 0 still looks and still commands


class Wait:
    """One call's wait. Its time runs from its making, through all of the call's requests."""

    def __init__(self, goal: str, timeout: Duration | None) -> None:
        self._goal = goal
        self._timeout = None if timeout is None else seconds(timeout, "timeout")
        self._reason = self._shown = ""
        self._began = self._spoke_at = time.monotonic()

    def because(self, reason: str) -> None:
        """Why it is not over yet; empty when all is going as it should."""
        self._reason = reason
        now = time.monotonic()
        if not reason:
            self._spoke_at = now
        elif reason != self._shown and now - self._spoke_at >= _QUIET_SECONDS:
            self._shown, self._spoke_at = reason, now + _QUIET_SECONDS
            print(f"Waiting for {self._goal}. {printable(reason)}", file=sys.stderr, flush=True)

    @contextlib.asynccontextmanager
    async def deadline(self, least: float = 0, reason: str = "") -> AsyncIterator[None]:
        left = None
        if self._timeout is not None:
            left = max(least, self._began + self._timeout - time.monotonic())
        timer = asyncio.timeout(left)
        try:
            async with timer:
                yield
        except TimeoutError:
            if not timer.expired():
                raise
            message = f"Timed out after {self._timeout:g} s waiting for {self._goal}."
            raise Timeout(f"{message} {reason or self._reason}".strip()) from None

    async def ask(self, request: Awaitable[T]) -> T:
        """One request, which is made even if the time is up."""
        async with self.deadline(_LEAST_SECONDS, "The session's controller has not answered."):
            return await request

    async def submit(self, connection: Connection, command: Command) -> Accepted:
        reason = "The session's controller has not answered, and may still carry the command out."
        async with self.deadline(_LEAST_SECONDS, reason):
            return await connection.submit(command)

    async def until(
        self,
        connection: Connection,
        obstacle: Callable[[Snapshot], str | None],
        step: int | None = None,
        job: int = NO_JOB,
    ) -> Snapshot:
        """Wait until there is no obstacle. It looks once even with a timeout of 0."""
        snapshot = None
        with log_and_ignore(Unreachable):
            snapshot = await self.ask(connection.snapshot())
        async with self.deadline():
            snapshot = snapshot or await self.despite_outages(connection.snapshot)
            while (reason := obstacle(snapshot)) is not None:
                self.because(reason)
                watch = Watch(snapshot.version, step, _QUIET_SECONDS, job)
                snapshot = await self.despite_outages(functools.partial(connection.snapshot, watch))
        return snapshot

    async def despite_outages(self, ask: Callable[[], Awaitable[T]]) -> T:
        """The session goes on while its login host is out of reach, and so does the wait."""
        while True:
            try:
                return await ask()
            except Unreachable as error:
                self.because(str(error))
                await asyncio.sleep(_QUIET_SECONDS)


def unready_nodes(snapshot: Snapshot) -> str:
    by_state: dict[str, list[str]] = {}
    for node in snapshot.nodes:
        if node.state not in ("ready", "spare"):
            by_state.setdefault(node.detail or node.state, []).append(node.node)
    parts = [
        f"{', '.join(names) if len(names) <= 4 else f'{len(names)} nodes'}: {state}"
        for state, names in by_state.items()
    ]
    return "; ".join(parts) + "." if parts else ""
