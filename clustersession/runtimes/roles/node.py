"""A process in a role: its port, its scratch folder, its log files, and when it is ready."""

import asyncio
import contextlib
import re
import time
from dataclasses import replace

from clustersession.agent.assisted import AssistedWorker, as_plain_argv
from clustersession.agent.lines import Lines
from clustersession.agent.worker import CannotStart, NodeContext
from clustersession.host import ports
from clustersession.model.orders import WorkerOrder
from clustersession.model.records import Output, Stream
from clustersession.model.words import length_in_words
from clustersession.runtimes.roles import scratch
from clustersession.runtimes.roles.logfiles import FollowedLogs
from clustersession.runtimes.roles.messages import RoleConfig, RoleStatus

_LOOK_SECONDS = (0.02, 1.0)
_EARLY_EXIT_SECONDS = 30.0  # a server may exit when its clients say goodbye, before they do
_FILE_SECONDS = 0.25


class RoleWorker(AssistedWorker):
    def __init__(self, context: NodeContext, order: WorkerOrder) -> None:
        super().__init__(context, order)
        self._files: FollowedLogs | None = None
        self._heard: dict[Stream, Lines] = {"stdout": Lines(), "stderr": Lines()}

    @property
    def _wanted(self) -> RoleConfig:
        assert isinstance(self.order.config, RoleConfig)
        return self.order.config

    def flush_output(self) -> None:
        super().flush_output()
        self._read_files(last=True)

    async def _prepare(self, cleanup: contextlib.ExitStack) -> None:
        path = await self._join_scratch(cleanup)
        with ports.hold_free_port() as holder:  # let go at the start: not every program can share
            self._update_details(RoleStatus, port=holder.getsockname()[1], scratch=path)
            await super()._prepare(cleanup)
            if self._wanted.logs:
                self._files = FollowedLogs(self.order.program.folder, self._wanted.logs)
                self._in_background(cleanup, self._follow_files())
        self._in_background(cleanup, self._await_readiness())

    async def _join_scratch(self, cleanup: contextlib.ExitStack) -> str:
        await self._until(lambda: not (s := self._wanted.scratch) or s.makes or s.path)
        if (wanted := self._wanted.scratch) is None:
            return ""
        path = await scratch.make(wanted, self.order.program) if wanted.makes else wanted.path
        cleanup.callback(scratch.leave, path, self.order.id)
        await scratch.join(path, self.order.id)
        return path

    def _launch_order(self) -> WorkerOrder:
        return replace(self.order, program=as_plain_argv(self.order.program))

    async def _await_readiness(self) -> None:
        await self.started
        start, limit = time.monotonic(), self._wanted.ready_within
        while not self.status.details_as(RoleStatus).ready:
            waited, port = time.monotonic() - start, self.status.details_as(RoleStatus).port
            if self._wanted.pattern is None and port and ports.is_listening(port):
                self._update_details(RoleStatus, ready=True)
            elif limit is not None and waited > limit:
                self._give_up(f"it did not {self._sign()} within {length_in_words(limit)}")
                return
            await asyncio.sleep(min(_LOOK_SECONDS[1], _LOOK_SECONDS[0] + waited / 50))

    def _sign(self) -> str:
        if self._wanted.pattern is None:
            return f"listen on its port ({self.status.details_as(RoleStatus).port})"
        return f"print a line that matches {self._wanted.pattern!r}"

    async def _run(self, cleanup: contextlib.ExitStack) -> None:
        await super()._run(cleanup)
        self._read_files(last=True)
        awaited = (
            self._wanted.ready_within is not None and not self.status.details_as(RoleStatus).ready
        )
        if awaited and self.status.exit == 0:
            raise CannotStart(f"it exited, and did not {self._sign()} first")
        if self._wanted.serves and self.status.exit == 0:
            await asyncio.wait([self._stop], timeout=_EARLY_EXIT_SECONDS)
            self._update_details(RoleStatus, exited_early=not self._stop.done())

    def _output(self, stream: Stream, data: bytes) -> None:
        super()._output(stream, data)
        if self._wanted.pattern is not None and not self.status.details_as(RoleStatus).ready:
            lines = self._heard[stream]
            self._look_for_sign(lines.feed(data) + lines.unfinished)

    def _look_for_sign(self, text: bytes) -> None:
        pattern, lines = self._wanted.pattern, text.decode(errors="replace").splitlines()
        if pattern is None or self.status.details_as(RoleStatus).ready:
            return
        if any(re.search(pattern, line) for line in lines):
            self._update_details(RoleStatus, ready=True)

    async def _follow_files(self) -> None:
        while True:
            await asyncio.sleep(_FILE_SECONDS)
            self._read_files()

    def _read_files(self, last: bool = False) -> None:
        if self._files and self.root and (lines := self._files.read(self.root.pids_seen, last)):
            self._look_for_sign(lines)
            unfinished = self._lines["stderr"].unfinished
            self._context.uplink.spool.add(
                Output(time.time(), self.order.id, self.label, "stderr", lines, unfinished)
            )


def create_worker(context: NodeContext, order: WorkerOrder) -> RoleWorker:
    return RoleWorker(context, order)
