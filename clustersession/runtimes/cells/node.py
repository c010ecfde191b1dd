"""A cell worker as its agent sees it, and the ranks of a cell's job, which run inside one."""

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
from clustersession.runtimes.cells.messages import (
    CellRankConfig,
    CellUpdate,
    Finished,
    JobAssignment,
    JobEnded,
    Listening,
    Show,
)

_LEAVE_SECONDS = 10.0  # after that its cell worker is killed, and the variables are lost


class CellWorker(Worker):
    def __init__(self, context: NodeContext, order: WorkerOrder) -> None:
        super().__init__(context, order)
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._sink: asyncio.StreamWriter | None = None
        self._message: ToWorker | None = None
        self._news: CellUpdate | None = None
        self._job: tuple[Worker, JobAssignment] | None = None

    @property
    def label(self) -> Label:
        return self._job[0].label if self._job else self.order.label

    @property
    def is_busy(self) -> bool:
        news, message = self._news, self._message
        idle = (
            news and message and news.assignment == message.id and isinstance(news.news, Finished)
        )
        return bool(self._job or (message and not idle))

    async def live(self) -> None:
        await super().live()
        self.ended.set_result(None)

    def receive(self, message: ToWorker) -> None:
        if self._news and self._news.assignment == message.id:  # a new controller has not heard it
            self._context.uplink.spool.add(self._news)
        self._message = message
        self._send(message.frame)

    def assign_job(self, job: Worker, job_assignment: JobAssignment) -> None:
        self._context.pipes.drain()
        self._job = (job, job_assignment)
        self._send(frames.pack(job_assignment))

    def end_job(self) -> None:
        self.flush_output()
        self._job = None

    def _send(self, frame: bytes) -> None:
        if self._sink and not self._sink.is_closing():
            self._sink.write(frame)

    async def _hear(self, message: rank.FromWorker, sink: asyncio.StreamWriter) -> None:
        spool = self._context.uplink.spool
        match message:
            case Listening():
                self._sink = sink
                self._send(self._message.frame if self._message else b"")
                self._send(frames.pack(self._job[1]) if self._job else b"")
            case Show(line):
                self._context.pipes.drain()
                spool.add(Output(time.time(), self.order.id, self.label, "shown", line))
            case CellUpdate():
                self.flush_output()
                self._news = CellUpdate(message.assignment, message.news, self.order.id)
                self._context.uplink.send_now(self._news)
            case _:
                await super()._hear(message, sink)


class CellJobWorker(Worker):
    """A rank with its own folder, status and orders, which runs in a cell worker's process."""

    def __init__(self, context: NodeContext, order: WorkerOrder, host: CellWorker) -> None:
        super().__init__(context, order)
        self._host = host
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def obey(self, order: WorkerOrder) -> None:
        super().obey(order)
        for profile in order.profiles:
            self._host.debugging.ask_for(profile)

    async def _run(self, cleanup: contextlib.ExitStack) -> None:
        order, host = self.order, self._host
        self._context.launcher.describe(order, self._folder)
        env = {**order.env, **identity(self._folder, order.label)}
        job_assignment = JobAssignment(
            order.id, self._folder, env, under_way=order.label.attempt == 1
        )
        host.assign_job(self, job_assignment)
        cleanup.callback(host.end_job)
        await either(host.started, host.ended)
        self._update(pid=host.status.pid, warm=host.status.warm)
        endings = [self._ended, host.root.exit if host.root else host.ended]
        await either(*endings, self._stop)
        if not any(ending.done() for ending in endings):
            host.assign_job(self, replace(job_assignment, evicted=True))
            patience = max(self._stop.result(), _LEAVE_SECONDS)
            await asyncio.wait(endings, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        if not self._ended.done():
            host.stop(within=0)
            await host.ended
            ended = host.status
            self._update(exit=ended.exit or 1, frozen=ended.frozen, vitals=ended.vitals)

    async def _hear(self, message: rank.FromWorker, sink: asyncio.StreamWriter) -> None:
        if isinstance(message, JobEnded):
            self._host.flush_output()
            self._update(exit=message.exit)
            self._ended.set_result(None)
        else:
            await super()._hear(message, sink)


def create_worker(context: NodeContext, order: WorkerOrder) -> Worker:
    if not isinstance(order.config, CellRankConfig):
        return CellWorker(context, order)
    if isinstance(host := context.workers.get(order.config.inside), CellWorker):
        return CellJobWorker(context, order, host)
    return Worker(context, replace(order, refusal="its cell worker has ended"))
