"""Joins this process's terminal, or its pipes, to a shell on a node."""

import asyncio
import contextlib
import os
import select
import shutil
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from typing import TextIO

from clustersession.client.connection import Connection
from clustersession.client.screens import kernel_shell
from clustersession.model.errors import ClusterError
from clustersession.protocol import frames
from clustersession.protocol.operations import Exit, ShellInput, ShellOutput
from clustersession.protocol.requests import OpenShell

_POLL_SECONDS = 0.1


async def run_shell(connection: Connection, node: str, folder: str, argv: tuple[str, ...]) -> int:
    notebook = kernel_shell() is not None  # its process's own streams are the server's
    size = _size() if os.isatty(0) and os.isatty(1) and not notebook else None
    request = OpenShell(node, folder, argv, os.environ.get("TERM", "dumb"), size)
    loop, over = asyncio.get_running_loop(), threading.Event()
    async with connection.stream(request) as (source, sink):

        def send(keys: ShellInput) -> None:
            loop.call_soon_threadsafe(sink.write, frames.pack(keys))

        if notebook:
            over.set()
            send(ShellInput(b""))
        with _raw() if size else contextlib.nullcontext():
            input_thread = loop.run_in_executor(None, _type, send, size, over)
            try:
                while not isinstance(
                    shown := await frames.receive(ShellOutput | Exit, source), Exit
                ):
                    _show(shown.data, sys.stderr if shown.is_error else sys.stdout)
                return shown.status
            except (EOFError, ConnectionError):
                raise ClusterError(f"The link to {node} was lost.") from None
            finally:
                over.set()
                await input_thread


def _type(
    send: Callable[[ShellInput], None], size: tuple[int, int] | None, over: threading.Event
) -> None:
    """Pass input on. This is a thread, since an event loop cannot watch a plain file."""
    while not over.is_set():
        if size and size != (now := _size()):
            size = now
            send(ShellInput(b"", size))
        if select.select([0], [], [], _POLL_SECONDS)[0]:
            data = os.read(0, 65536)
            send(ShellInput(data))
            if not data:
                return


def _show(data: bytes, stream: TextIO) -> None:
    if hasattr(stream, "buffer"):
        stream.buffer.write(data)
    else:
        stream.write(data.decode(errors="replace"))
    stream.flush()


def _size() -> tuple[int, int]:
    columns, rows = shutil.get_terminal_size()
    return rows, columns


@contextlib.contextmanager
def _raw() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
