"""Passes each request to the controller on the login host, with the files that it needs."""

import asyncio
import contextlib
from dataclasses import replace

from clustersession.gateway.login_files import LoginFiles
from clustersession.gateway.login_link import GatewayChannel, LoginLink
from clustersession.history.sessions import SessionFolder
from clustersession.history.writer import Writer
from clustersession.model.commands import Run, Stop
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
    Refused,
    Reply,
    Request,
    Submit,
    Upload,
    Watch,
    Working,
)
from clustersession.runtimes.cells.messages import RunCell
from clustersession.transport.serving import Caller, Questions, answer_request, splice

_FromLogin = Reply | Ended | Question | Working
_RETRY_SECONDS = 0.05
_WATCH_SECONDS = 30.0


class _SessionOver(Exception):
    """The history is here now, and the client reads that."""


class Gateway:
    def __init__(self, folder: SessionFolder) -> None:
        self._folder, self._questions = folder, Questions()
        self._link = LoginLink(folder, self._questions.ask)
        self._files = LoginFiles(folder, self._link)
        self._ending = asyncio.Lock()
        self._ended = asyncio.Event()

    async def run(self) -> None:
        """While the link is up, watch for results and for the end. Only a client brings it up."""
        while not self._ended.is_set():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _WATCH_SECONDS)
            if self._link.is_up and not self._ended.is_set():
                with log_and_ignore(ClusterError, _SessionOver), contextlib.ExitStack() as channels:
                    reply, _ = await self._forward(self._own_request(), channels)
                    if isinstance(reply, Snapshot):
                        await self._files.fetch_results(reply, everything=True)
        await self._link.close()

    async def serve(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with (
            contextlib.closing(sink),
            log_and_ignore(EOFError, OSError, ProtocolError, _SessionOver),
        ):
            while not self._ended.is_set() and await self._serve_one(Caller(source, sink)):
                pass

    async def _serve_one(self, caller: Caller) -> bool:
        """Whether the connection can carry another request."""
        shells: list[GatewayChannel] = []
        with contextlib.ExitStack() as channels:
            request = await frames.receive(Request, caller.source)
            if self._folder.is_abandoned and not self._link.was_ever_up:
                self._give_up(None)
                return False

            async def answer() -> Reply:
                await self._link.bring_up()
                reply, channel = await self._forward(await self._outward(request), channels)
                if isinstance(request, OpenShell | OpenTunnel) and reply == Done():
                    shells.append(channel)
                if isinstance(request, Download) and isinstance(reply, Done):
                    return Done(await self._files.receive(reply.path, request.target))
                return reply

            reply = await answer_request(caller, answer, self._questions)
            if not self._link.was_ever_up:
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
                command = Run(await files.send_job(spec, request.id))
                code_file = request.code_file and await files.send(request.code_file)
                return replace(request, command=command, code_file=code_file)
            case RunCell():
                return replace(request, cell=await files.send_cell(request.cell))
            case Upload():
                source = await files.send(request.source)
                return replace(
                    request, source=source, folder=await files.folder_there(request.folder)
                )
            case Download():
                target = files.in_transit(request.source)
                return replace(
                    request, target=target, folder=await files.folder_there(request.folder)
                )
            case OpenShell():
                return replace(request, folder=await files.folder_there(request.folder))
        return request

    async def _forward(
        self, request: Request, channels: contextlib.ExitStack
    ) -> tuple[Reply, GatewayChannel]:
        """Any request can be sent again, since a command carries an id."""
        while not self._ended.is_set():
            with log_and_ignore(EOFError):
                await self._link.bring_up()
                channel = channels.enter_context(self._link.channel())
                reply = await self._exchange(channel, request)
                if isinstance(reply, Ended):
                    await self._end()
                else:
                    return await self._follow_up(request, reply), channel
            channels.close()
            await asyncio.sleep(_RETRY_SECONDS)
        raise _SessionOver

    async def _exchange(self, channel: GatewayChannel, request: Request) -> Reply | Ended:
        channel.write(frames.pack(request))
        while True:
            message: _FromLogin = await frames.receive(_FromLogin, channel.reader)
            if isinstance(message, Question):
                answer = None
                with log_and_ignore(ClusterError):
                    answer = await self._questions.ask(message.prompt)
                channel.write(frames.pack(Answer(answer)))
            elif not isinstance(message, Working):
                return message

    async def _follow_up(self, request: Request, reply: Reply) -> Reply:
        match request, reply:
            case Submit(command=Run()), Accepted(answer=job):
                self._files.job_accepted(request.id, job)
                return Accepted(job, self._files.take_notices())
            case Submit(command=Run()), Refused(bad_input=True):
                self._files.job_accepted(request.id, None)
            case _, Snapshot():
                return await self._files.fetch_results(reply)
        return reply

    async def _end(self) -> None:
        async with self._ending:
            if not self._ended.is_set():
                self._folder.end(await self._files.finish())
                self._ended.set()

    def _own_request(self) -> Request:
        """The client that abandoned the start may have gone before it could stop the session."""
        return Submit("abandoned", Stop()) if self._folder.is_abandoned else Watch()

    def _give_up(self, problem: str | None) -> None:
        """Nothing was ever started there, so there is nothing to stop, and no reason to log in."""
        spec = self._folder.record().spec
        Writer(self._folder.path).close()
        self._folder.end(Snapshot(spec.name, spec.provider, "stopped", 0, problem=problem))
        self._ended.set()
