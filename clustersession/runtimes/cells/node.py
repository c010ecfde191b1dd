"""A cell worker as its agent sees it, and the guests that run a job's cell inside one."""

import asyncio
import contextlib
import time
from dataclasses import replace

from clustersession.agent.launching import either, identity
from clustersession.agent.worker import NodeContext, Worker
from clustersession.model.orders import Label, WorkerOrder
from clustersession.model.records import Output
from clustersession.protocol import frames, rank
from clustersession.protocol.agent import ToWorker
from clustersession.runtimes.cells.messages import CellUpdate, Finished

_LEAVE_SECONDS = 10.0  # a guest that takes longer costs its cell worker's life, and its variables


class CellWorker(Worker):
    def __init__(self, context: NodeContext, order: WorkerOrder) -> None:
        super().__init__(context, order)
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._line: asyncio.StreamWriter | None = None
        self._brief: ToWorker | None = None
        self._news: CellUpdate | None = None
        self._guest: tuple[Worker, rank.JobAssignment] | None = None

    @property
    def label(self) -> Label:
        return self._guest[0].label if self._guest else self.order.label

    @property
    def is_busy(self) -> bool:
        news, brief = self._news, self._brief
        idle = news and brief and news.duty == brief.duty and isinstance(news.news, Finished)
        return bool(self._guest or (brief and not idle))

    async def live(self) -> None:
        await super().live()
        self.ended.set_result(None)

    def brief(self, brief: ToWorker) -> None:
        if self._news and self._news.duty == brief.duty:  # a new controller has not heard it
            self._context.uplink.spool.add(self._news)
        self._brief = brief
        self._send(brief.frame)

    def lodge(self, guest: Worker, lodging: rank.JobAssignment) -> None:
        self._context.pipes.drain()
        self._guest = (guest, lodging)
        self._send(frames.pack(lodging))

    def see_off(self) -> None:
        self.hand_in_output()
        self._guest = None

    def _send(self, frame: bytes) -> None:
        if self._line and not self._line.is_closing():
            self._line.write(frame)

    async def _hear(self, message: rank.FromWorker, sink: asyncio.StreamWriter) -> None:
        spool = self._context.uplink.spool
        match message:
            case rank.Listening():
                self._line = sink
                self._send(self._brief.frame if self._brief else b"")
                self._send(frames.pack(self._guest[1]) if self._guest else b"")
            case rank.Show(line):
                self._context.pipes.drain()
                spool.add(Output(time.time(), self.order.id, self.label, "shown", line))
            case CellUpdate():
                self.hand_in_output()
                self._news = CellUpdate(message.duty, message.news, self.order.id)
                self._context.uplink.send_now(self._news)
            case _:
                await super()._hear(message, sink)


class CellJobWorker(Worker):
    """It has a worker's folder, status and orders, and another's process."""

    def __init__(self, context: NodeContext, order: WorkerOrder, home: CellWorker) -> None:
        super().__init__(context, order)
        self._home = home
        self._departed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def _run(self, leftovers: contextlib.ExitStack) -> None:
        order, home = self.order, self._home
        self._context.launcher.describe(order, self._folder)
        env = {**order.env, **identity(self._folder, order.label)}
        lodging = rank.JobAssignment(
            order.id, self._folder, env, under_way=order.label.attempt == 1
        )
        home.lodge(self, lodging)
        leftovers.callback(home.see_off)
        await either(home.started, home.ended)
        self._update(pid=home.status.pid, warm=home.status.warm)
        endings = [self._departed, home.root.exit if home.root else home.ended]
        await either(*endings, self._stop)
        if not any(ending.done() for ending in endings):
            home.lodge(self, replace(lodging, evicted=True))
            patience = max(self._stop.result(), _LEAVE_SECONDS)
            await asyncio.wait(endings, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        if not self._departed.done():
            home.stop(within=0)
            await home.ended
            ended = home.status
            self._update(exit=ended.exit or 1, frozen=ended.frozen, vitals=ended.vitals)

    async def _hear(self, message: rank.FromWorker, sink: asyncio.StreamWriter) -> None:
        if isinstance(message, rank.JobEnded):
            self._home.hand_in_output()
            self._update(exit=message.exit)
            self._departed.set_result(None)
        else:
            await super()._hear(message, sink)
