"""Runs one piece of work for all the requests that came in meanwhile."""

import asyncio
import time
from collections.abc import Callable

_QUICK_SECONDS = 0.005  # work that takes no longer is never put off
_REST = 2.0  # times what it took


class Pacer:
    """After long work it rests, which leaves time for clients however often work is asked for."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._due: asyncio.Handle | None = None
        self._rested_at = 0.0

    def soon(self) -> None:
        if self._due is None:
            loop, rest = asyncio.get_running_loop(), self._rested_at - time.monotonic()
            self._due = loop.call_later(rest, self.now) if rest > 0 else loop.call_soon(self.now)

    def now(self) -> None:
        self.cancel()
        began = time.thread_time()
        self._work()
        took = time.thread_time() - began
        self._rested_at = time.monotonic() + _REST * (took - _QUICK_SECONDS)

    def cancel(self) -> None:
        if self._due:
            self._due.cancel()
        self._due = None
