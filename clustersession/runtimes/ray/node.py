"""A Ray node as its agent sees it, and the workers that Ray starts below it."""

import asyncio
import contextlib
import math
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from clustersession.agent.sampling import GpuWatcher, Meter
from clustersession.agent.tails import Tail
from clustersession.agent.worker import NodeContext, Worker
from clustersession.host import processes
from clustersession.host.processes import Process
from clustersession.model.debug import log_and_ignore
from clustersession.model.metrics import Load
from clustersession.model.orders import NO_RANK, Label, WorkerOrder
from clustersession.model.records import Output, Sample, Stream
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.specs import Program
from clustersession.protocol import frames, rank
from clustersession.runtimes.ray.messages import (
    JOB_LAUNCH,
    RAY_LOGS,
    RayNodeStatus,
    RayStatus,
    RayUsage,
)

_LOOK_SECONDS = 0.1
_WORKING_SECONDS = 5.0  # so that the status does not change with every call
_LOG_FILE = re.compile(r"(?:worker-.*-(\d+)\.(?:out|err)|raylet\.err)")
_MARK = re.compile(
    rb"^(?::(actor_name|task_name|job_id):(.*)|.*__ray_tqdm_magic_token__.*)\n", re.MULTILINE
)


@dataclass
class _Log:
    tail: Tail
    stream: Stream
    pid: int
    name: str = "raylet"


@dataclass
class _RayWorker:
    meter: Meter = field(default_factory=Meter)
    actor: str = ""

    def is_in_call(self, title: str, load: Load) -> bool:
        """An actor that merely exists shows its class. An async one never shows more."""
        return not self.actor or "." in title or (load.cpu_percent or 0) >= 50


class RayNode(Worker):
    def __init__(self, context: NodeContext, order: WorkerOrder) -> None:
        super().__init__(context, order)
        self._line: asyncio.StreamWriter | None = None
        self._told: RuntimeData | None = None
        self._logs: dict[str, _Log | None] = {}  # None once it has been read to its end
        self._listed_at, self._worked_at = 0, -math.inf
        self._ray_workers: dict[int, _RayWorker] = {}

    @property
    def is_busy(self) -> bool:
        return self.status.details_as(RayNodeStatus).working

    def obey(self, order: WorkerOrder) -> None:
        before = self.order
        if order.label != self._label:
            self._read_logs()
            self._label = order.label
        super().obey(replace(order, staging=False))
        self.order = order
        if self.started.done() and replace(order, config=None) != replace(before, config=None):
            self._describe_job()
        if self.status.details_as(RayNodeStatus).serving != order.label.job:
            self._update_details(RayNodeStatus, serving=order.label.job)
        self._tell()

    def samples(self, tree: Sequence[Process], gpus: GpuWatcher) -> Iterator[Sample]:
        for process in tree:
            if (worker := self._ray_workers.get(process.pid)) and (title := _title(process.pid)):
                own = [process, *processes.descendants([process.pid], tree)]
                load = worker.meter.measure(own, gpus.reading_for({p.pid for p in own}))
                if worker.is_in_call(title, load):
                    self._worked_at = time.monotonic()
                yield Sample(time.time(), self.label_of(process.pid, title), load)
            elif worker:
                worker.meter.measure([process], None)
        working = time.monotonic() - self._worked_at < _WORKING_SECONDS
        if working != self.status.details_as(RayNodeStatus).working:
            self._update_details(RayNodeStatus, working=working)

    def processes(self) -> dict[int, Label]:
        return {pid: self.label_of(pid) for pid in self._ray_workers if _title(pid)}

    def label_of(self, pid: int, task: str = "") -> Label:
        worker = self._ray_workers.get(pid)
        return self._named(pid, (worker and worker.actor) or task or _title(pid))

    def flush_output(self) -> None:
        super().flush_output()
        self._read_logs()

    def _named(self, pid: int, name: str) -> Label:
        number = name.rpartition("/")[2]
        return replace(
            self._label, rank=int(number) if number.isdigit() else NO_RANK, role=name, pid=pid
        )

    def _launch_order(self) -> WorkerOrder:
        label = replace(self._label, job=0)
        return replace(
            self.order, label=label, program=Program("module", "clustersession.runtimes.ray.daemon")
        )

    async def _run(self, cleanup: contextlib.ExitStack) -> None:
        cleanup.callback(asyncio.create_task(self._follow_logs()).cancel)
        await super()._run(cleanup)

    async def _follow_logs(self) -> None:
        await self.started
        self._describe_job()
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            self._read_logs()

    def _describe_job(self) -> None:
        """A new worker of Ray's waits for this file, and so for the job's own files."""
        path = f"{self._folder}/{JOB_LAUNCH}"
        with log_and_ignore(OSError):
            if self.order.staging:
                self._context.files.drop(path)
                os.unlink(path)
            else:
                self._context.launcher.describe(self.order, self._folder, JOB_LAUNCH)
                self._context.files.keep_file(path)

    def _read_logs(self) -> None:
        self._find_logs()
        for name, log in self._logs.items():
            if log is None:
                continue
            ended = bool(log.pid) and processes.look(log.pid) is None
            self._store(log, log.tail.read(last=ended))
            if ended:
                self._logs[name] = None
                self._ray_workers.pop(log.pid, None)

    def _find_logs(self) -> None:
        folder = f"{self._folder}/{RAY_LOGS}"
        with log_and_ignore(OSError):
            changed = os.stat(folder).st_mtime_ns
            if changed < self._listed_at - 10**9:  # such a time is coarse
                return
            self._listed_at = time.time_ns()
            for name in os.listdir(folder):
                if name not in self._logs and (found := _LOG_FILE.fullmatch(name)):
                    stream: Stream = "stdout" if name.endswith(".out") else "stderr"
                    pid = int(found[1] or 0)
                    log = self._logs[name] = _Log(Tail(f"{folder}/{name}"), stream, pid)
                    if pid:
                        log.name = "worker"
                        self._ray_workers.setdefault(pid, _RayWorker())

    def _store(self, log: _Log, text: bytes) -> None:
        """Ray writes the name of each task or actor into the log, ahead of its output."""
        position = 0
        for mark in [*_MARK.finditer(text), None]:
            if lines := text[position : mark.start() if mark else None]:
                label = self._named(log.pid, log.name)
                record = Output(time.time(), self.order.id, label, log.stream, lines)
                self._context.uplink.spool.add(record)
            if mark and mark[1] in (b"actor_name", b"task_name"):
                log.name = mark[2].decode(errors="replace")[:80]
                if mark[1] == b"actor_name" and log.pid in self._ray_workers:
                    self._ray_workers[log.pid].actor = log.name
            position = mark.end() if mark else 0

    def _tell(self) -> None:
        if self._line and not self._line.is_closing() and self.order.config != self._told:
            self._told = self.order.config
            self._line.write(frames.pack(self._told))

    async def _hear(self, message: rank.FromWorker, sink: asyncio.StreamWriter) -> None:
        match message:
            case RayStatus():
                self._line = sink
                self._update_details(RayNodeStatus, ray=message)
                self._tell()
            case RayUsage():
                self._context.uplink.spool.add(message)
            case _:
                await super()._hear(message, sink)


def create_worker(context: NodeContext, order: WorkerOrder) -> RayNode:
    return RayNode(context, order)


def _title(pid: int) -> str:
    """The task or the actor that a worker shows in its process title, or nothing while idle."""
    title = processes.proc_file(pid, "cmdline").partition(b"\0")[0].decode(errors="replace")
    return title[5:85].strip() if title.startswith("ray::") and "::IDLE" not in title else ""
