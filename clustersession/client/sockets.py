"""Connections to a controller. An idle one is kept: making it costs more than most requests."""

import asyncio
import os
import socket
import weakref
from pathlib import Path
from typing import Any

from clustersession.host.folders import is_private
from clustersession.protocol import frames

_READ_BYTES = 1 << 20


class ControllerSocket:
    """A bare socket, which unlike a stream belongs to no one event loop."""

    def __init__(self, address: str) -> None:
        self.socket, self.key = socket.socket(socket.AF_UNIX), (os.getpid(), address)
        self.socket.setblocking(False)
        self.close = weakref.finalize(self, self.socket.close)

    async def connect(self) -> None:
        # After /tmp has been emptied, anybody can take the name of a dead controller's folder.
        if not is_private(Path(self.key[1]).parent):
            raise FileNotFoundError(self.key[1])
        await asyncio.get_running_loop().sock_connect(self.socket, self.key[1])

    async def send(self, message: object) -> None:
        await asyncio.get_running_loop().sock_sendall(self.socket, frames.pack(message))

    async def receive(self, kind: Any) -> Any:
        sizes = frames.sizes_in(await self._read(frames.HEADER_BYTES))
        return frames.message_of(kind, sizes, await self._read(sum(sizes)))

    async def _read(self, size: int) -> bytes:
        loop, pieces = asyncio.get_running_loop(), []
        while size:
            if not (piece := await loop.sock_recv(self.socket, min(size, _READ_BYTES))):
                raise EOFError
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)


class SocketPool:
    def __init__(self) -> None:
        self._idle: list[ControllerSocket] = []

    async def take(self, address: str) -> ControllerSocket:
        if self._idle and (idle := self._idle.pop()).key == (os.getpid(), address):
            return idle
        idle = ControllerSocket(address)
        await idle.connect()
        return idle

    def put_back(self, idle: ControllerSocket) -> None:
        self._idle[:] = [idle]
