"""Passes each request to the controller on the login host, with the files that it needs."""

import asyncio
import contextlib
from dataclasses import replace

from clustersession.gateway.login_files import LoginFiles
from clustersession.gateway.login_link import GatewayChannel, LoginLink
from clustersession.history.sessions import SessionFolder
from clustersession.history.writer import Writer
from clustersession.model.commands import Run
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError, ProtocolError
from clustersession.model.snapshot import Snapshot
from clustersession.protocol import frames
from clustersession.protocol.gateway import Ended
from clustersession.protocol.requests import (
    Accepted,
    Answer,
    Done,
    Download,
    OpenShell,
    OpenTunnel,
    Question,
    Reply,
    Request,
    Submit,
    Upload,
    Watch,
    Working,
)
from clustersession.runtimes.cells.messages import RunCell
from clustersession.transport.serving import Caller, Questions, attend, splice

_Said = Reply | Ended | Question | Working
_RETRY_SECONDS = 0.05
_WATCH_SECONDS = 30.0


class _Over(Exception):
    """The history is here now, and the client reads that."""


class Gateway:
    def __init__(self, folder: SessionFolder) -> None:
        self._folder, self._questions = folder, Questions()
        self._line = LoginLink(folder, self._questions.ask)
        self._files = LoginFiles(folder, self._line)
        self._ending = asyncio.Lock()
        self._ended = asyncio.Event()

    async def run(self) -> None:
        """While the line is up, watch for outputs and for the end. Only a client brings it up."""
        while not self._ended.is_set():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _WATCH_SECONDS)
            if self._line.is_up and not self._ended.is_set():
                with log_and_ignore(ClusterError, _Over), contextlib.ExitStack() as channels:
                    await self._forward(Watch(), channels)
        await self._line.close()

    async def serve(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with contextlib.closing(sink), log_and_ignore(EOFError, OSError, ProtocolError, _Over):
            while not self._ended.is_set() and await self._serve_one(Caller(source, sink)):
                pass

    async def _serve_one(self, caller: Caller) -> bool:
        """Whether the connection can carry another request."""
        shells: list[GatewayChannel] = []
        with contextlib.ExitStack() as channels:
            request = await frames.receive(Request, caller.source)

            async def answer() -> Reply:
                await self._line.bring_up()
                reply, channel = await self._forward(await self._outward(request), channels)
                joined = isinstance(request, OpenShell | OpenTunnel) and reply == Done()
                shells.extend([channel] * joined)
                if isinstance(request, Download) and isinstance(reply, Done):
                    return Done(await self._files.receive(reply.path, request.target))
                return reply

            reply = await attend(caller, answer, self._questions)
            if not self._line.was_ever_up:
                self._give_up(getattr(reply, "message", None))
            await caller.tell(reply)
            for channel in shells:
                await splice(caller, channel.reader, channel.write)
        return not shells

    async def _outward(self, request: Request) -> Request:
        """The request as it reads on the login host."""
        files = self._files
        match request:
            case Submit(command=Run(spec)):
                return replace(request, command=Run(await files.send_job(spec, request.id)))
            case RunCell():
                return replace(request, cell=await files.send_cell(request.cell))
            case Upload():
                source = await files.send(request.source)
                return replace(
                    request, source=source, folder=await files.far_folder(request.folder)
                )
            case Download():
                target = files.in_transit(request.source)
                return replace(
                    request, target=target, folder=await files.far_folder(request.folder)
                )
            case OpenShell():
                return replace(request, folder=await files.far_folder(request.folder))
        return request

    async def _forward(
        self, request: Request, channels: contextlib.ExitStack
    ) -> tuple[Reply, GatewayChannel]:
        """Any request can be sent again, since a command carries an id."""
        while not self._ended.is_set():
            with log_and_ignore(EOFError):
                await self._line.bring_up()
                channel = channels.enter_context(self._line.channel())
                reply = await self._exchange(channel, request)
                if isinstance(reply, Ended):
                    await self._end()
                else:
                    await self._follow_up(request, reply)
                    return reply, channel
            channels.close()
            await asyncio.sleep(_RETRY_SECONDS)
        raise _Over

    async def _exchange(self, channel: GatewayChannel, request: Request) -> Reply | Ended:
        channel.write(frames.pack(request))
        while True:
            said: _Said = await frames.receive(_Said, channel.reader)
            if isinstance(said, Question):
                answer = None
                with log_and_ignore(ClusterError):
                    answer = await self._questions.ask(said.prompt)
                channel.write(frames.pack(Answer(answer)))
            elif not isinstance(said, Working):
                return said

    async def _follow_up(self, request: Request, reply: Reply) -> None:
        match request, reply:
            case Submit(command=Run(spec)), Accepted(answer=job):
                self._files.expect_outputs(job, spec, request.id)
            case _, Snapshot():
                await self._files.fetch_outputs(reply)

    async def _end(self) -> None:
        async with self._ending:
            if not self._ended.is_set():
                await self._files.fetch_outputs(None)
                await self._files.fetch_history()
                self._ended.set()

    def _give_up(self, problem: str | None) -> None:
        """Nothing was ever started there, so there is nothing to stop, and no reason to log in."""
        spec = self._folder.record().spec
        Writer(self._folder.path).close()
        self._folder.end(Snapshot(spec.name, spec.provider, "stopped", 0, problem=problem))
        self._ended.set()
