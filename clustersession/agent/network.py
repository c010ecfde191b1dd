"""The agent's TCP ports: those it reserves for stores, and the one where it answers probes."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable, Iterable

from clustersession.model.orders import Probe

_SPARE_PORTS = 3
_HELD_PORTS = 4  # after use, until their rank 0 has surely bound them
_PROBE_SECONDS = 2.0
_GREETING = b"clustersession\n"


class Ports:
    """A socket that is bound but does not listen keeps its port from being handed out at random,
    and still lets rank 0 bind it.
    """

    def __init__(self) -> None:
        self._spare: dict[int, socket.socket] = {}
        self._used: deque[socket.socket] = deque()
        self.replace(())

    @property
    def spare(self) -> tuple[int, ...]:
        return tuple(self._spare)

    def replace(self, used: Iterable[int]) -> bool:
        """Returns whether the spare ports have changed."""
        self._used.extend(self._spare.pop(port) for port in used if port in self._spare)
        missing = _SPARE_PORTS - len(self._spare)
        for _ in range(missing):
            holder = socket.socket()
            holder.bind(("", 0))  # without SO_REUSEADDR, so that nobody else has this port
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._spare[holder.getsockname()[1]] = holder
        while len(self._used) > _HELD_PORTS:
            self._used.popleft().close()
        return missing > 0


class Prober:
    def __init__(self, on_answer: Callable[[], None]) -> None:
        self._on_answer = on_answer
        self._probes: dict[int, asyncio.Task[bool]] = {}

    @property
    def answers(self) -> tuple[tuple[int, bool], ...]:
        return tuple(
            (number, task.result()) for number, task in self._probes.items() if task.done()
        )

    def obey(self, probes: Iterable[Probe]) -> None:
        self._probes = {p.id: self._probes.get(p.id) or self._start(p) for p in probes}

    def _start(self, probe: Probe) -> asyncio.Task[bool]:
        task = asyncio.create_task(_is_answered(probe))
        task.add_done_callback(lambda _: self._on_answer())
        return task


async def answer_probes(address: str) -> int:
    """Start answering, and return the port. Nothing is ever read from it."""

    def greet(_: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        sink.write(_GREETING)
        sink.close()

    server = await asyncio.start_server(greet, sock=socket.create_server((address, 0)))
    port: int = server.sockets[0].getsockname()[1]
    return port


async def _is_answered(probe: Probe) -> bool:
    async def ask() -> bytes:
        source, sink = await asyncio.open_connection(probe.address, probe.port)
        with contextlib.closing(sink):
            return await source.read(len(_GREETING))

    try:
        return await asyncio.wait_for(ask(), _PROBE_SECONDS) == _GREETING
    except (OSError, asyncio.TimeoutError):
        return False
