"""What the controller and the gateway do alike, as the one process that serves a session."""

import asyncio
import gc
import os
import resource
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path

from clustersession.host.processes import keep_buffers_on_the_heap
from clustersession.host.tasks import TaskOwner
from clustersession.host.temp_files import TempFiles, listen_at
from clustersession.model.debug import log_and_ignore

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


def detach() -> None:
    if os.fork():  # so that the client has no child to reap, and its end cannot be ours
        os._exit(0)
    keep_buffers_on_the_heap()
    raise_file_limit()
    gc.set_threshold(50_000)  # each turn makes objects for every node, and next to no cycles


def raise_file_limit() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with log_and_ignore(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))


def leave_on_signals(leave: Callable[[], object]) -> None:
    """A reboot, a logout or a hub's idle cull sends these, and none of them means to stop."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, leave)


def open_for_clients(handler: Handler, address: Path, files: TempFiles, tasks: TaskOwner) -> None:
    """Standard output is closed then, which tells the client that started us."""

    def listen() -> None:
        tasks.start(asyncio.start_unix_server(handler, sock=listen_at(str(address)), backlog=1024))

    listen()
    files.keep(str(address), listen)
    os.dup2(2, 1)
