"""Runs our coroutines for blocking callers, on a loop of our own, so theirs can be running."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from clustersession.model.errors import ClusterError

T = TypeVar("T")
_UNDO_SECONDS = 30.0
_WAKE_SECONDS = 0.2
_Calls = queue.SimpleQueue[Callable[[], None] | None]
_calls: contextvars.ContextVar[_Calls] = contextvars.ContextVar("calls")


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    calls, started = _Calls(), list[asyncio.Task[T]]()

    def start() -> None:
        _calls.set(calls)
        started.append(asyncio.create_task(work))
        started[0].add_done_callback(lambda _: calls.put(None))

    def abandon() -> None:
        if started:
            _abandon(started[0])
        else:  # it was interrupted before it was handed over
            work.close()
            calls.put(None)

    background = loop()
    try:
        background.call_soon_threadsafe(start)
        while call := _next_call(calls):
            call()
    except BaseException:  # interrupted: let it undo what it had begun
        background.call_soon_threadsafe(abandon)
        with contextlib.suppress(queue.Empty):
            while not (started and started[0].done()) and calls.get(timeout=_UNDO_SECONDS):
                pass
        raise
    try:
        return started[0].result()
    except ClusterError as error:
        raise error.with_traceback(None) from error.__cause__  # our frames would tell nothing


def _next_call(calls: _Calls) -> Callable[[], None] | None:
    """Python misses a signal that comes just before it blocks, until it next wakes."""
    while True:
        with contextlib.suppress(queue.Empty):
            return calls.get(timeout=_WAKE_SECONDS)


def _abandon(task: asyncio.Task[Any]) -> None:
    task.cancel()
    task.add_done_callback(lambda done: done.cancelled() or done.exception())  # nobody will ask


async def on_callers_thread(function: Callable[[], T]) -> T:
    """Run a prompt there, since a notebook shows it and Ctrl-C interrupts it only there."""
    calls = _calls.get(None)
    if calls is None:
        return await asyncio.to_thread(function)
    result: concurrent.futures.Future[T] = concurrent.futures.Future()

    def call() -> None:
        if result.set_running_or_notify_cancel():
            result.set_result(function())

    calls.put(call)
    return await asyncio.wrap_future(result)


def loop() -> asyncio.AbstractEventLoop:
    return _loop(os.getpid())


@functools.cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """Each pid has its own loop, since a forked child has lost its parent's thread."""
    made = asyncio.new_event_loop()
    threading.Thread(target=made.run_forever, name=f"clustersession-{pid}", daemon=True).start()
    return made
