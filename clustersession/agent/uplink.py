"""The agent's end of the link. It takes whichever link came last from the newest controller."""

import asyncio
import contextlib
from collections.abc import Callable

from clustersession.agent.spool import Spool
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ProtocolError
from clustersession.model.orders import NodeOrders, Pace
from clustersession.model.records import Record
from clustersession.model.status import NodeStatus
from clustersession.protocol import frames
from clustersession.protocol.agent import (
    Ack,
    AskCode,
    AskStacks,
    DamagedMessage,
    Heartbeat,
    Hello,
    JobCode,
    Shutdown,
    Superseded,
    ToAgent,
    ToWorker,
    Update,
)

Instruction = JobCode | NodeOrders | ToWorker | AskStacks | Shutdown
_BACKLOG_BYTES = 256 << 10  # the most output that a status has to wait behind
_PASSING_SECONDS = 0.1
_MOST_DAMAGED = 3  # in a row; after more the agent lets itself be replaced


class Uplink:
    def __init__(
        self, folder: str, status: Callable[[], NodeStatus], obey: Callable[[Instruction], None]
    ) -> None:
        self.spool = Spool(folder, self._flush_in_time)
        self._status, self._obey = status, obey
        self._loop = asyncio.get_running_loop()
        self._sink: asyncio.StreamWriter | None = None
        self._epoch = self._sent = self._damaged = 0
        self._status_changed = self._flush_due = self._spoke = False
        self._backlog: asyncio.Task[None] | None = None
        self.pace = Pace()
        self._beat = self._loop.call_later(self.pace.heartbeat, self._heartbeat)
        self._held: asyncio.TimerHandle | None = None  # sends the records that are held back

    @property
    def linked(self) -> bool:
        return self._sink is not None

    def status_changed(self) -> None:
        self._status_changed = True
        self._flush_soon()

    def status_changed_in_passing(self) -> None:
        """No decision waits for it, and another change is about to follow."""
        if not self._status_changed:
            self._status_changed = True
            self._loop.call_later(_PASSING_SECONDS, self._flush)

    def send_now(self, record: Record) -> None:
        self._flush_due = True  # so that no other is scheduled
        self.spool.add(record)
        self._flush()

    def ask(self, question: AskCode) -> None:
        if self._sink:
            self._sink.write(frames.pack(question))

    def keep_pace(self, pace: Pace) -> None:
        if pace != self.pace:
            self.pace = pace
            self._beat.cancel()
            self._heartbeat()

    async def drain(self) -> None:
        self._flush()
        while self._backlog:
            await asyncio.wait([self._backlog])
        if self._sink:
            self._sink.transport.set_write_buffer_limits(0)
            with log_and_ignore(OSError):
                await self._sink.drain()

    async def serve(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        # The relay takes a closed socket for our death, so only the far end closes it.
        with contextlib.closing(sink), log_and_ignore(EOFError, OSError):
            with log_and_ignore(ProtocolError):
                await self._listen(source, sink)
            if self._damaged <= _MOST_DAMAGED:
                sink.write(frames.pack(DamagedMessage()))
                while await source.read(65536):
                    pass

    async def _listen(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        try:
            while True:
                message = await frames.receive(ToAgent, source)
                self._hear(message, sink)
                if isinstance(message, NodeOrders | Ack):
                    self._damaged = 0
        except ProtocolError:
            if self._sink is sink:
                self._damaged += 1
            raise
        finally:
            if self._sink is sink:
                self._sink = None

    def _hear(self, message: ToAgent, sink: asyncio.StreamWriter) -> None:
        if isinstance(message, Hello):
            self._greet(message, sink)
        elif sink is not self._sink:
            return
        elif isinstance(message, Ack):
            self.spool.forget_through(min(message.stored, self._sent))
        else:
            self._obey(message)

    def _greet(self, hello: Hello, sink: asyncio.StreamWriter) -> None:
        if hello.epoch < self._epoch:
            sink.write(frames.pack(Superseded()))
            return
        if self._sink and hello.epoch > self._epoch:
            self._sink.write(frames.pack(Superseded()))
        if self._backlog:
            self._backlog.cancel()
        self._sink, self._epoch, self._backlog = sink, hello.epoch, None
        self._sent = max(hello.received, self.spool.forgotten)
        self.status_changed()

    def _heartbeat(self) -> None:
        if self._sink and not self._spoke and self._backlog is None:
            self._sink.write(frames.pack(Heartbeat()))
        self._spoke = False
        self._beat = self._loop.call_later(self.pace.heartbeat, self._heartbeat)

    def _flush_in_time(self) -> None:
        if not (self.pace.hold and self.spool.can_wait):
            self._flush_soon()
        elif self._held is None:
            self._held = self._loop.call_later(self.pace.hold, self._flush)

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if self._held:
            self._held.cancel()
            self._held = None
        self.spool.close_batch(join=bool(self.pace.hold))
        sink = self._sink
        if sink is None or sink.is_closing():
            return
        while sink.transport.get_write_buffer_size() < _BACKLOG_BYTES and not sink.is_closing():
            frame = self.spool.frame_after(self._sent)
            if frame is None:
                break
            sink.write(frame)
            self._sent, self._spoke = self._sent + 1, True
        if self._status_changed:
            self._status_changed = False
            sink.write(frames.pack(Update(self._status(), self.spool.last)))
        if self._sent < self.spool.last and self._backlog is None:
            self._backlog = asyncio.create_task(self._flush_when_drained(sink))

    async def _flush_when_drained(self, sink: asyncio.StreamWriter) -> None:
        with log_and_ignore(OSError):
            await sink.drain()
        self._backlog = None
        self._flush()
