"""The agent's TCP ports: those it reserves for stores, and the one where it answers probes."""

import asyncio
import contextlib
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from clustersession.model.debug import log_and_ignore
from clustersession.model.orders import Peer

_SPARE_PORTS = 3
_HELD_PORTS = 4  # a used port stays held until rank 0 has surely bound it
_PROBE_SECONDS = 2.0
_PAUSE_SECONDS = 1.0
_SLOW_SECONDS = 60.0
_URGENT_SECONDS, _URGENT_DELAYS = 0.7, (0.0, 0.2, 0.4)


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
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.reach: dict[str, dict[str, bool]] = {}
        self.frozen: tuple[str, ...] = ()
        self._on_change = on_change
        self._slow_since: dict[tuple[str, str], float] = {}
        self._watches: dict[Peer, asyncio.Task[None]] = {}

    def obey(self, peers: tuple[Peer, ...]) -> None:
        for peer in self._watches.keys() - set(peers):
            self._watches.pop(peer).cancel()
        for peer in set(peers) - self._watches.keys():
            self._watches[peer] = asyncio.create_task(self._watch(peer))
        listed = {peer.identity for peer in peers}
        self._slow_since = {at: since for at, since in self._slow_since.items() if at[0] in listed}
        self._publish({name: found for name, found in self.reach.items() if name in listed})

    async def _watch(self, peer: Peer) -> None:
        """All addresses are tried only after a first miss, ours or the controller's."""
        while True:
            if not peer.suspect and await self._answers(peer, peer.addresses[0]):
                found = {**self.reach.get(peer.identity, {}), peer.addresses[0]: True}
            else:
                answers = await asyncio.gather(*(self._answers(peer, a) for a in peer.addresses))
                found = dict(zip(peer.addresses, answers, strict=True))
            self._publish({**self.reach, peer.identity: found})
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _answers(self, peer: Peer, address: str) -> bool:
        """An agent that is starved of CPU is slow, not dead, for a long while."""
        probing = _probe_urgently(peer, address) if peer.urgent else _probe(peer, address)
        answer, place = await probing, (peer.identity, address)
        if answer is not None:
            self._slow_since.pop(place, None)
            return answer
        is_its_own = len(peer.addresses) == 1 or self.reach.get(peer.identity, {}).get(address)
        waited = time.monotonic() - self._slow_since.setdefault(place, time.monotonic())
        return bool(is_its_own) and waited < _SLOW_SECONDS

    def _publish(self, reach: dict[str, dict[str, bool]]) -> None:
        answering = {(name, at) for name, found in reach.items() for at in found if found[at]}
        heard = {name for name, _ in answering - self._slow_since.keys()}
        frozen = tuple(sorted({name for name, _ in answering} - heard))
        if (reach, frozen) != (self.reach, self.frozen):
            self.reach, self.frozen = reach, frozen
            self._on_change()


class Greeter:
    """Answers probes with the node's identity, and never reads from them.

    It has a thread of its own, so that an agent which waits for a disk is not taken for frozen.
    """

    def __init__(self, address: str, identity: str) -> None:
        self._listener, self._greeting = socket.create_server((address, 0)), f"{identity}\n"
        self.port: int = self._listener.getsockname()[1]
        self._note_progress()
        threading.Thread(target=self._answer, name="probes", daemon=True).start()

    def _note_progress(self) -> None:
        self._ran_at = time.monotonic()
        asyncio.get_running_loop().call_later(_SLOW_SECONDS / 10, self._note_progress)

    def _answer(self) -> None:
        while True:
            try:
                with self._listener.accept()[0] as line:
                    if time.monotonic() - self._ran_at < _SLOW_SECONDS:  # or the agent has hung
                        line.sendall(self._greeting.encode())
            except ConnectionError:  # the prober has given up
                pass
            except OSError:  # such as a lack of descriptors
                time.sleep(_PAUSE_SECONDS / 10)


async def _probe_urgently(peer: Peer, address: str) -> bool | None:
    """TCP would take a second to send a lost packet again, so new connections stand in for that.

    A host's kernel accepts them however busy its CPUs are.
    """

    async def probe_after(delay: float) -> bool | None:
        await asyncio.sleep(delay)
        return await _probe(peer, address, _URGENT_SECONDS - delay)

    tries = [asyncio.create_task(probe_after(delay)) for delay in _URGENT_DELAYS]
    try:
        for finished in asyncio.as_completed(tries):
            if (answer := await finished) is not False:
                return answer
        return False
    finally:
        for each in tries:
            each.cancel()


async def _probe(peer: Peer, address: str, seconds: float = _PROBE_SECONDS) -> bool | None:
    """It must say who it is, since a bridge's address can be the same on every host.

    None is a host that accepts the connection, and an agent that says nothing in time.
    """
    with socket.socket() as line:
        line.setblocking(False)
        try:
            with contextlib.suppress(BlockingIOError):
                line.connect((address, peer.port))
            await _until_readable(line, seconds)
            return line.recv(256) == f"{peer.identity}\n".encode()
        except BlockingIOError:
            with log_and_ignore(OSError):
                line.getpeername()
                return None
        except OSError:
            pass
        return False


async def _until_readable(line: socket.socket, seconds: float) -> None:
    """Before Python 3.12, `wait_for` swallows a cancellation that comes with its result."""
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(line, woken.set)
    timer = loop.call_later(seconds, woken.set)
    try:
        await woken.wait()
    finally:
        timer.cancel()
        loop.remove_reader(line)
