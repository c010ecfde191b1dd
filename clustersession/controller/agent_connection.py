"""The controller's side of one agent's life, across as many links as that takes."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from clustersession.controller.recorder import Recorder
from clustersession.model.errors import ClusterError, Hopeless
from clustersession.model.orders import NO_JOB, NodeOrders, Pace
from clustersession.model.specs import Allocation
from clustersession.protocol import frames
from clustersession.protocol.agent import (
    Ack,
    AskCode,
    AskStacks,
    Batch,
    DamagedMessage,
    FromAgent,
    Hello,
    JobCode,
    Shutdown,
    Superseded,
    ToAgent,
    ToWorker,
    Update,
)
from clustersession.providers import Link
from clustersession.scheduler.events import Event, Heard, Late, Observed
from clustersession.transport.dialer import Dialer
from clustersession.transport.handshake import AgentGone, why_ended

SILENCE_SECONDS = 3.0  # or three heartbeats, if that is longer
_MISSED_BEATS = 3
_REDIAL_SECONDS = (0.1, 10.0)
_REFUSED_SECONDS = 60.0  # before a login that needed a person is tried again
_DEAD_LINK_SECONDS = 30.0
_PROVIDER_SECONDS = 1.0


@dataclass(frozen=True)
class ConnectionContext:
    """What every connection needs from the controller."""

    epoch: int
    dialer: Dialer
    recorder: Recorder
    post: Callable[[Event], None]
    code_of: Callable[[int, int], JobCode]  # by job and offset
    step_down: Callable[[], None]
    doubt: Callable[[], asyncio.Future[None] | None]
    batch_turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class AgentConnection:
    def __init__(
        self, context: ConnectionContext, node: str, boot: int, allocation: Allocation
    ) -> None:
        self._context, self._node, self._boot, self._allocation = context, node, boot, allocation
        self._agent = f"{node}/{boot}"
        self._link: Link | None = None
        self._orders: NodeOrders | None = None
        self._to_workers: dict[int, ToWorker] = {}
        self._code_sent: set[int] = set()
        self._acknowledged = self._announced = 0
        self._heard_at, self._silent = time.monotonic(), False
        self._linked_at = 0.0
        self._met = False  # this agent has spoken, to us or to an earlier controller
        self._ending = self._has_notice = self._late = False
        self._heartbeat = Pace().heartbeat

    @property
    def caught_up(self) -> bool:
        """Whether all that the ranks wrote before the last status has arrived, or cannot."""
        received = self._context.recorder.received(self._agent)
        return received >= self._announced or self._link is None or self._silent

    async def run(self, start: bool) -> None:
        """Raises ClusterError, with the reason, once the agent is known to be gone."""
        delay = _REDIAL_SECONDS[0]
        try:
            while not self._ending:
                try:
                    await self._talk(start)
                except ClusterError as error:
                    if isinstance(error, AgentGone) or self._ending or (start and not self._met):
                        raise
                    fresh = time.monotonic() - self._heard_at < SILENCE_SECONDS
                    delay = _REDIAL_SECONDS[0] if fresh else min(2 * delay, _REDIAL_SECONDS[1])
                    await self._ask_provider()
                    self._fall_silent()
                    await asyncio.sleep(_REFUSED_SECONDS if isinstance(error, Hopeless) else delay)
                start = False
        finally:
            self._context.recorder.finish_lines(self._node)

    def command(self, orders: NodeOrders) -> None:
        before, self._orders = self._orders, orders
        if orders is not before and orders != before:
            if orders.pace.heartbeat < self._heartbeat and not self._silent:
                self._heard_at = time.monotonic()  # it has yet to learn of the quicker pace
            self._heartbeat = orders.pace.heartbeat
            self._to_workers = {
                w.id: b for w in orders.workers if (b := self._to_workers.get(w.id))
            }
            self._send_orders()

    def send_to_worker(self, message: ToWorker) -> None:
        self._to_workers[message.worker] = message
        self._send(message)

    def ask(self, question: AskStacks) -> bool:
        """Whether an answer can be expected."""
        self._send(question)
        return self._link is not None and not self._silent

    def ask_to_end(self) -> bool:
        """Whether the agent can be expected to hand in its last output and go."""
        self._ending = True
        self._send(Shutdown())
        return self._link is not None and self._met and not self._silent

    def tick(self, now: float) -> None:
        """`now` is a time by which all that had arrived has been read."""
        stored = self._context.recorder.stored(self._agent)
        if stored > self._acknowledged:
            self._acknowledged = stored
            self._send(Ack(stored))
        if self._met and now - self._heard_at > max(
            SILENCE_SECONDS, _MISSED_BEATS * self._heartbeat
        ):
            self._fall_silent()
        if (
            self._link
            and self._met
            and now - max(self._heard_at, self._linked_at) > _DEAD_LINK_SECONDS
        ):
            self._link.reader.set_exception(ClusterError("its link has gone quiet"))

    def check_lateness(self, now: float) -> None:
        patience = _MISSED_BEATS * self._heartbeat
        if not self._late and patience < SILENCE_SECONDS and now - self._heard_at > patience:
            self._late = True
            self._context.doubt()  # its provider may have suspended it
            self._context.post(Late(self._node, self._boot, late=True))

    async def _ask_provider(self) -> None:
        """Its reason for a loss, such as a cancelled job, says more than the peers' probes do."""
        if not self._silent and (checked := self._context.doubt()):
            await asyncio.wait([checked], timeout=_PROVIDER_SECONDS)

    async def _ask_about_notice(self) -> None:
        """Only the provider can tell a preemption from the end of the allocation."""
        if not self._has_notice:
            self._has_notice = True
            await self._ask_provider()

    def _fall_silent(self) -> None:
        if not self._silent:
            self._context.doubt()
        self._silent = True
        self._context.post(Heard(self._node, self._boot, silent=True))

    async def _talk(self, start: bool) -> None:
        context = self._context
        self._met |= not start
        link = await context.dialer.link(self._node, self._allocation, self._boot, start)
        try:
            self._link, self._code_sent, self._linked_at = link, set(), time.monotonic()
            self._send(Hello(context.epoch, context.recorder.received(self._agent)))
            self._send_orders()
            for message in self._to_workers.values():
                self._send(message)
            while True:
                message = await frames.receive(FromAgent, link.reader)
                if isinstance(message, Update) and message.status.has_notice:
                    await self._ask_about_notice()
                elif isinstance(message, Batch) and self._orders and self._orders.pace.hold:
                    await self._wait_for_turn()
                self._hear(message)
        except EOFError:
            raise await why_ended(link) from None
        finally:
            self._link = None
            await link.close()

    async def _wait_for_turn(self) -> None:
        """Thousands of batches in a row would keep clients and statuses waiting."""
        self._heard_at = math.inf  # the wait is ours, and no silence of the node's
        async with self._context.batch_turn:
            await asyncio.sleep(0)

    def _hear(self, message: FromAgent) -> None:
        context = self._context
        self._heard_at, self._met = time.monotonic(), True
        if self._silent:
            self._silent = False
            context.post(Heard(self._node, self._boot, silent=False))
        if self._late:
            self._late = False
            context.post(Late(self._node, self._boot, late=False))
        match message:
            case Batch():
                context.recorder.add_batch(self._node, self._agent, message)
            case Update(status, after):
                self._announced = after
                context.post(Observed(self._node, self._boot, status))
            case AskCode(job, offset) if job in self._code_sent:
                self._send(context.code_of(job, offset))
            case Superseded():
                context.step_down()
            case DamagedMessage():
                raise ClusterError("its agent got a damaged message")

    def _send_orders(self) -> None:
        if self._orders is None or self._link is None:
            return
        jobs = {worker.label.job for worker in self._orders.workers}
        self._code_sent &= jobs  # the agent keeps one job's code, and a job can come back
        for job in jobs - self._code_sent - {NO_JOB}:
            self._code_sent.add(job)
            self._send(self._context.code_of(job, 0))
        self._send(self._orders)

    def _send(self, message: ToAgent) -> None:
        if self._link:
            self._link.write(frames.pack(message))
