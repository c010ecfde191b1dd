"""The one SSH connection to the login host, made again whenever a client needs it."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Iterator

from clustersession.files.hosts import FileError, RemoteHost
from clustersession.history.sessions import SessionFolder
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import BadInput, ClusterError, Hopeless, Unreachable
from clustersession.protocol import frames
from clustersession.protocol.gateway import Carried, Dismiss, Hosted
from clustersession.providers import Ask, Link
from clustersession.providers.ssh.connections import Connections
from clustersession.transport import opening
from clustersession.transport.handshake import closed_on_failure


class GatewayChannel:
    """One connection to the controller."""

    def __init__(self, link: Link, number: int) -> None:
        self.reader = asyncio.StreamReader()
        self._link, self._number = link, number

    def write(self, data: bytes) -> None:
        self._link.write(frames.pack(Carried(self._number, data)))


class LoginLink:
    def __init__(self, folder: SessionFolder, ask: Ask) -> None:
        self._record = record = folder.record()
        assert record.spec.login is not None
        self.login = record.spec.login
        self._ssh = Connections(f"{record.id}g", record.spec.settings.get("config"), ask)
        self._host_file = folder.login_host
        self._link: Link | None = None
        self._dialling = asyncio.Lock()
        self._channels: dict[int, GatewayChannel] = {}
        self._numbers = itertools.count()
        self.hosted = Hosted("", "")

    @property
    def was_ever_up(self) -> bool:
        return self._host_file.exists()

    @property
    def is_up(self) -> bool:
        return self._link is not None

    async def bring_up(self) -> None:
        async with self._dialling:
            if self._link is None:
                link = await self._run("clustersession.gateway.login_side")
                async with closed_on_failure(link):
                    link.write(frames.pack(self._record))
                    self.hosted = await frames.receive(Hosted, link.reader)
                self._link, self._listener = link, asyncio.create_task(self._listen(link))

    @contextlib.contextmanager
    def channel(self) -> Iterator[GatewayChannel]:
        """Raises EOFError if the link is down."""
        if self._link is None:
            raise EOFError
        number = next(self._numbers)
        channel = self._channels[number] = GatewayChannel(self._link, number)
        try:
            yield channel
        finally:
            self._channels.pop(number, None)
            channel.write(b"")

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[RemoteHost]:
        link = await self._run("clustersession.transport.remote.server")
        try:
            yield RemoteHost(link)
        except (FileError, BadInput):
            raise
        except ClusterError as error:
            raise Unreachable(f"The link to the login host {self.login} broke: {error}.") from None
        finally:
            await link.close()

    async def close(self) -> None:
        """For good, once the history is here."""
        if self._link:
            self._link.write(frames.pack(Dismiss()))
            await self._listener
        await self._ssh.close()

    async def _run(self, module: str) -> Link:
        spec = self._record.spec
        request = {"task": "serve", "module": module, "tmp": spec.env.get("CLUSTERSESSION_TMP")}
        host = self._host_file.read_text() if self.was_ever_up else ""
        try:
            async with closed_on_failure(await self._ssh.open(self.login)) as shake:
                if host:
                    shake.link.write(opening.hop_to(host, shake.marker))
                    await shake.cue()
                await shake.run_opening(opening.for_login_host(spec, shake.marker))
                arrival = await shake.send(request)
                await shake.cue()
        except ClusterError as error:
            may_pass = self.was_ever_up and not isinstance(error, Hopeless)
            message = f"Cannot reach the login host {self.login}: {str(error).rstrip('.')}."
            raise (Unreachable if may_pass else ClusterError)(message) from None
        if not host:
            self._host_file.write_text(arrival.host)
        return shake.link

    async def _listen(self, link: Link) -> None:
        with log_and_ignore(EOFError, ClusterError):
            while True:
                carried: Carried = await frames.receive(Carried, link.reader)
                if carried.data and carried.channel in self._channels:
                    self._channels[carried.channel].reader.feed_data(carried.data)
                elif channel := self._channels.pop(carried.channel, None):
                    channel.reader.feed_eof()
        self._link = None
        while self._channels:
            self._channels.popitem()[1].reader.feed_eof()
        await link.close()
