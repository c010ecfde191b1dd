"""Empties the workers' pipes, whatever becomes of their content, so that no rank ever blocks."""

import asyncio
import contextlib
import fcntl
import os
import selectors
from collections.abc import Callable

_PIPE_BYTES = 256 << 10
_FLOOD_BYTES = 16 << 10
_REST_SECONDS = (0.005, 0.1)


class Pump:
    """After a quiet spell a pipe is read at once. A steady trickle is read ten times a second:
    waking for every line would cost the ranks more CPU than all our other work.
    """

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._loop = asyncio.get_running_loop()
        self._rest = _REST_SECONDS[0]
        self._loop.add_reader(self._selector, self._wake)

    def add(self, pipe: int, consume: Callable[[bytes], None]) -> None:
        os.set_blocking(pipe, False)
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._selector.register(pipe, selectors.EVENT_READ, consume)
        self._rest = _REST_SECONDS[0]

    def remove(self, pipe: int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(pipe)
        os.close(pipe)

    def drain(self) -> int:
        """Read what is there now; returns the most bytes that one pipe held."""
        most = 0
        for key, _ in self._selector.select(0):
            with contextlib.suppress(BlockingIOError):
                if data := os.read(key.fd, 4 * _PIPE_BYTES):
                    key.data(data)
                    most = max(most, len(data))
                else:
                    self._selector.unregister(key.fd)
        return most

    def _wake(self) -> None:
        self._loop.remove_reader(self._selector)
        self._work()

    def _work(self) -> None:
        most = self.drain()
        if most == 0:
            self._rest = max(_REST_SECONDS[0], self._rest / 2)
            self._loop.add_reader(self._selector, self._wake)
        elif most >= _FLOOD_BYTES:
            self._rest = _REST_SECONDS[0]
            self._loop.call_soon(self._work)
        else:
            self._rest = min(_REST_SECONDS[1], self._rest * 1.5)
            self._loop.call_later(self._rest, self._work)
