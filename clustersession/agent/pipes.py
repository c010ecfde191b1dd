"""Empties the workers' pipes, whatever becomes of their content, so that no rank ever blocks."""

import asyncio
import contextlib
import fcntl
import os
import selectors
from collections.abc import Callable

from clustersession.model.debug import log_and_ignore

_PIPE_BYTES = 256 << 10
_PLAIN_PIPE_BYTES = 16 << 10  # where a pipe does not tell its size
_REST_SECONDS = (0.005, 0.1)
_AIM = 1 / 8  # how full the fullest pipe is to be when it is read


class PipeReader:
    """After a quiet spell a pipe is read at once. A steady trickle is read ten times a second:
    waking for every line would cost the ranks more CPU than all our other work. A flood is read
    just often enough, so that its pieces are few and large.
    """

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._loop = asyncio.get_running_loop()
        self._rest = _REST_SECONDS[0]
        self._loop.add_reader(self._selector, self._wake)

    def add(self, pipe: int, consume: Callable[[bytes], None]) -> None:
        os.set_blocking(pipe, False)
        size = _PLAIN_PIPE_BYTES
        with log_and_ignore(AttributeError, OSError):
            size = fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)  # small, for a user who has very many
            size = fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._selector.register(pipe, selectors.EVENT_READ, (consume, size))
        self._rest = _REST_SECONDS[0]

    def remove(self, pipe: int) -> None:
        with log_and_ignore(KeyError):
            self._selector.unregister(pipe)
        os.close(pipe)

    def drain(self) -> float:
        """Read what is there now; returns how full the fullest pipe was."""
        most = 0.0
        for key, _ in self._selector.select(0):
            with contextlib.suppress(BlockingIOError):
                if data := os.read(key.fd, 4 * _PIPE_BYTES):
                    consume, size = key.data
                    consume(data)
                    most = max(most, len(data) / size)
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
        elif most >= 1 / 2:
            self._rest = _REST_SECONDS[0]
            self._loop.call_soon(self._work)
        else:
            rest = self._rest * min(1.5, _AIM / most)
            self._rest = min(max(_REST_SECONDS[0], rest), _REST_SECONDS[1])
            self._loop.call_later(self._rest, self._work)
