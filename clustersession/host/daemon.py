"""What the controller and the gateway do alike, as the one process that serves a session."""

import asyncio
import gc
import os
import resource
from collections.abc import Awaitable, Callable
from pathlib import Path

from clustersession.host.processes import keep_buffers_on_the_heap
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


async def open_for_clients(handler: Handler, address: Path) -> None:
    """Standard output is closed then, which tells the client that started us."""
    address.unlink(missing_ok=True)
    await asyncio.start_unix_server(handler, address, backlog=1024)
    address.chmod(0o600)
    os.dup2(2, 1)
