"""Runs our coroutines for blocking callers, on a loop of our own, so theirs can be running."""

import asyncio
import functools
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from clustersession.model.errors import ClusterError

T = TypeVar("T")
_UNDO_SECONDS = 30.0


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    finished = threading.Event()

    async def watched() -> T:
        try:
            return await work
        finally:
            finished.set()

    future = asyncio.run_coroutine_threadsafe(watched(), _loop(os.getpid()))
    try:
        return future.result()
    except ClusterError as error:
        raise error.with_traceback(None) from error.__cause__  # our frames would tell nothing
    except BaseException:
        if future.cancel():  # interrupted: let it undo what it had begun
            finished.wait(_UNDO_SECONDS)
        raise


@functools.cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for each pid, since a forked child has lost its parent's thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"clustersession-{pid}", daemon=True).start()
    return loop
