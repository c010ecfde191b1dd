"""One worker, as its agent sees it, from its start until its whole tree is gone."""

import asyncio
import contextlib
import functools
import logging
import os
import shutil
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from clustersession.agent.debugging import DebugRelay
from clustersession.agent.launching import Launcher, either
from clustersession.agent.lines import Lines
from clustersession.agent.notice import Notice
from clustersession.agent.pipes import PipeReader
from clustersession.agent.process_tracker import ProcessTracker, ProcessTree
from clustersession.agent.sampling import GpuWatcher, Meter
from clustersession.agent.saves import OpenSince, SaveRecord, SaveWatch
from clustersession.agent.stacks import Inspector
from clustersession.agent.uplink import Uplink
from clustersession.agent.vitals import VitalsMonitor
from clustersession.host.open_files import copy_mark
from clustersession.host.processes import Process
from clustersession.host.tasks import TaskOwner
from clustersession.host.temp_files import TempFiles, listen_at
from clustersession.model.debug import log_and_ignore
from clustersession.model.debugging import Breakpoint, Profilable
from clustersession.model.errors import ProtocolError
from clustersession.model.evidence import RankFacts
from clustersession.model.orders import NO_JOB, NO_RANK, Label, LoopOrder, WorkerOrder
from clustersession.model.records import (
    Blob,
    Output,
    Pressure,
    Reports,
    Sample,
    Stream,
    result_blob,
)
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.status import LoopStatus, WorkerStatus
from clustersession.protocol import frames, rank
from clustersession.protocol.agent import ToWorker

_TAIL_BYTES = 16 << 10
_AFTER_NOTICE_SECONDS = 0.5
_LINGER_SECONDS = 1.0  # for a finished rank's children, such as a `tee`
_CANNOT_START = 127
_SAVE_POLL_SECONDS = 0.05
_LATE_SAVE_SECONDS = 10.0
_LOGGED = {"pid", "warm", "refusal", "exit", "frozen", "gone", "loop"}
_log = logging.getLogger(__name__)


class CannotStart(Exception):
    """Why a worker cannot be started."""


@dataclass(frozen=True)
class NodeContext:
    """What the workers of a node share."""

    folder: str
    tracker: ProcessTracker
    launcher: Launcher
    pipes: PipeReader
    uplink: Uplink
    workers: Mapping[int, "Worker"]  # by id
    files: TempFiles
    restore_files: Callable[[], None]
    copies: str  # the folder of its copies of working folders
    notice: Notice


class Worker:
    def __init__(self, context: NodeContext, order: WorkerOrder) -> None:
        self.order, self._label = order, order.label
        self.status = WorkerStatus(order.id)
        self.root: ProcessTree | None = None
        self._meter = Meter()
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._context = context
        self._folder = f"{context.folder}/w{order.id}"
        self.inspector, self._vitals = Inspector(self._folder), VitalsMonitor()
        self._lines: dict[Stream, Lines] = {"stdout": Lines(), "stderr": Lines()}
        self._reports = Lines()
        self.debugging = DebugRelay(order, self._show_breakpoint)
        self._tail, self._tail_at = b"", 0.0
        self._stop: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        self._staged: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._reordered = asyncio.Event()
        self._channel: asyncio.StreamWriter | None = None
        self._has_signal = False  # the one that asks it to stop
        self._guided: LoopOrder | None = None
        self._saves, self._started_at = SaveRecord(order.id), time.time()
        self._open_since = OpenSince()
        self._copy_mark: tuple[int, int] | None = None
        self._save_watch: SaveWatch | None = None  # once a planned restart has asked for one

    @property
    def label(self) -> Label:
        return self._label

    @property
    def is_busy(self) -> bool:
        return True

    def obey(self, order: WorkerOrder) -> None:
        self.order = order
        self._reordered.set()
        self.debugging.obey(order)
        if order.stop_within is not None:
            self.stop(order.stop_within)
        if not order.staging and not self._staged.done():
            self._staged.set_result(None)
        self._guide()

    def receive(self, message: ToWorker) -> None:
        """A message from the runtime's controller side. A plain worker gets none."""

    def take_notice(self) -> None:
        """The whole node was sent SIGTERM. The controller may be away, so none of this waits."""
        if self.status.loop:
            self._guide()
        elif self.root and not self._has_signal:
            self._has_signal = True
            if self.order.signal != "SIGTERM":
                # A sleeping Python can miss a signal that comes while it handles another.
                ask, number = self.root.ask_to_end, signal.Signals[self.order.signal]
                asyncio.get_running_loop().call_later(_AFTER_NOTICE_SECONDS, ask, number)

    def stop(self, within: float) -> None:
        if not self._stop.done():
            self._stop.set_result(within)

    async def live(self) -> None:
        await either(self._staged, self._stop)
        with contextlib.ExitStack() as cleanup:
            refusal = self.order.refusal
            try:
                if not refusal and not self._stop.done():
                    await self._make_folder(cleanup)
                    if await self._prepared(cleanup):
                        await self._run(cleanup)
            except CannotStart as error:
                refusal = str(error)
            except OSError as error:
                refusal = f"{error.filename or self.order.program.target}: {error.strerror}"
            if refusal:
                self._update(exit=_CANNOT_START, refusal=refusal)
            self.flush_output()
        self._update(gone=True)

    def samples(self, tree: Sequence[Process], gpus: GpuWatcher) -> Iterator[Sample]:
        if self.label.rank != NO_RANK:
            load = self._meter.measure(tree, gpus.reading(self.order.local_rank))
            if self.root and (memory := self._vitals.saw(self.root.pid, load)):
                self._context.uplink.spool.add(Pressure(self.label, memory))
            yield Sample(time.time(), self.label, load)

    def record_saves(self, tree: Sequence[Process]) -> None:
        if self.order.label.job != NO_JOB:
            pids = [process.pid for process in tree]
            self._saves.update(self.order.program, pids)
            self._open_since.update(pids)

    def processes(self) -> dict[int, Label]:
        """The processes whose stacks are shown, by pid."""
        return {self.root.pid: self.label} if self.root and not self.root.exit.done() else {}

    def flush_output(self) -> None:
        self._context.pipes.drain()
        for stream, lines in self._lines.items():
            if last := lines.finish():
                self._context.uplink.spool.add(
                    Output(time.time(), self.order.id, self.label, stream, last)
                )

    async def _make_folder(self, cleanup: contextlib.ExitStack) -> None:
        files, address = self._context.files, f"{self._folder}/{rank.SOCKET}"
        self._context.restore_files()
        os.mkdir(self._folder)
        cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
        cleanup.callback(files.drop, self._folder)
        files.keep_folder(self._folder)
        tasks = TaskOwner()
        cleanup.callback(tasks.cancel)

        def listen() -> None:
            tasks.start(self._accept(listen_at(address)))

        listen()
        files.keep(address, listen)
        self._open_reports(cleanup)
        files.keep(f"{self._folder}/{rank.REPORTS}", lambda: self._open_reports(cleanup))

    async def _accept(self, listener: socket.socket) -> None:
        with contextlib.closing(await asyncio.start_unix_server(self._serve, sock=listener)):
            await asyncio.Event().wait()

    def _open_reports(self, cleanup: contextlib.ExitStack) -> None:
        """A pipe whose path was removed is still read, for the processes that have it open."""
        pipes = self._context.pipes
        os.mkfifo(f"{self._folder}/{rank.REPORTS}")
        reports = os.open(f"{self._folder}/{rank.REPORTS}", os.O_RDWR)  # so that it never ends
        cleanup.callback(pipes.remove, reports)
        pipes.add(reports, self._report)

    async def _prepared(self, cleanup: contextlib.ExitStack) -> bool:
        """False if it is stopped first."""
        preparing = asyncio.create_task(self._prepare(cleanup))
        await either(preparing, self._stop)
        preparing.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await preparing
        return not self._stop.done()

    async def _prepare(self, cleanup: contextlib.ExitStack) -> None:
        """The job's files are there. Returns when the process may start, or raises Refusal."""
        await self._until(lambda: not self.order.waits_for)

    async def _until(self, ordered: Callable[[], object]) -> None:
        while not ordered():
            self._reordered.clear()
            await self._reordered.wait()

    def _launch_order(self) -> WorkerOrder:
        return self.order

    async def _run(self, cleanup: contextlib.ExitStack) -> None:
        context, pipes, order = self._context, self._context.pipes, self._launch_order()
        context.restore_files()  # it may have waited long for the job's files
        if (folder := order.program.folder).startswith(f"{context.copies}/"):
            self._copy_mark = copy_mark(folder)
            context.files.keep(folder, functools.partial(os.makedirs, folder))
        self.record_saves(())  # it may be killed before the first look
        with contextlib.ExitStack() as theirs:
            streams = []
            for stream in self._lines:
                source, sink = os.pipe()
                cleanup.callback(pipes.remove, source)
                theirs.callback(os.close, sink)
                pipes.add(source, functools.partial(self._output, stream))
                streams.append(sink)
            launched = await context.launcher.launch(order, self._folder, streams, self._stop)
        if launched:
            await self._supervise(*launched)

    async def _supervise(self, root: ProcessTree, warm: bool) -> None:
        self.root = root
        self._update(pid=root.pid, warm=warm)
        self.started.set_result(None)
        await self._until_stopped(root)
        if root.exit.done():
            self._exited(root.exit.result())
            patience = _LINGER_SECONDS if root.exit.result() == 0 else 0
        else:
            deadline = time.monotonic() + self._stop.result()
            if self.order.program.folder != self.order.program.home:
                self.record_saves(self._context.tracker.census().get(root, ()))
            self._ask_to_end(root)
            await asyncio.wait([root.exit], timeout=self._stop.result())
            patience = deadline - time.monotonic()
        await self._context.tracker.end_tree(root, max(0, patience))
        self._saves.close(root.exit.result())

    def _ask_to_end(self, root: ProcessTree) -> None:
        if self._has_signal:  # A second would interrupt its save.
            return
        number, self._has_signal = signal.Signals[self.order.signal], True
        if number == signal.SIGTERM:
            with log_and_ignore(OSError):
                Path(self._folder, rank.TERMINATED).touch()
        root.ask_to_end(number)

    async def _until_stopped(self, root: ProcessTree) -> None:
        reporting = asyncio.create_task(self._report_saves(root))
        try:
            await either(root.exit, self._stop, reporting)
        finally:
            reporting.cancel()
        if reporting.done():
            reporting.result()  # it ends only by a crash
        # A save may have begun while the order to stop was on its way.
        deadline = time.monotonic() + _LATE_SAVE_SECONDS
        while self._save_watch and not root.exit.done() and time.monotonic() < deadline:
            if not self._save_watch.has_a_save_open(self._pids(root)):
                return
            await asyncio.sleep(_SAVE_POLL_SECONDS / 10)

    def _pids(self, root: ProcessTree) -> list[int]:
        return [process.pid for process in self._context.tracker.census().get(root, ())]

    async def _report_saves(self, root: ProcessTree) -> None:
        while True:
            await self._until(lambda: self.order.watch_saves)
            folder, lasting = self.order.program.folder, self._open_since.lasting()
            watch = SaveWatch(folder, self._context.folder, self._started_at, lasting)
            self._save_watch = watch
            while self.order.watch_saves:
                pids = self._pids(root)
                if (saving := await asyncio.to_thread(watch.is_saving, pids)) != self.status.saving:
                    self._update(saving=saving)
                await asyncio.sleep(_SAVE_POLL_SECONDS)
            self._update(saving=None)

    def _exited(self, code: int) -> None:
        self._context.pipes.drain()
        frozen = self.root is not None and self.root.frozen
        self._update(exit=code, frozen=frozen, **self._circumstances() if code else {})

    def _circumstances(self) -> dict[str, Any]:
        tail = (self._tail + self._lines["stderr"].unfinished).decode(errors="backslashreplace")
        crash = self.inspector.crash(self.status.pid or 0)
        folder, peak = self.order.program.folder, self.root.peak_rss if self.root else 0
        vitals = self.status.vitals or self._vitals.vitals(
            self.status, folder, peak, self._tail_at, crash
        )
        lost_files = self._copy_mark is not None and copy_mark(folder) != self._copy_mark
        return {"tail": tail, "vitals": vitals, "lost_files": lost_files}

    def _output(self, stream: Stream, data: bytes) -> None:
        lines = self._lines[stream]
        whole = lines.feed(data)
        if stream == "stderr":
            self._tail, self._tail_at = (self._tail + whole)[-_TAIL_BYTES:], time.monotonic()
            self.inspector.saw_stderr(whole)
        record = Output(time.time(), self.order.id, self.label, stream, whole, lines.unfinished)
        self._context.uplink.spool.add(record)

    def _report(self, data: bytes) -> None:
        if whole := self._reports.feed(data):
            self._context.uplink.spool.add(Reports(self.label, whole))

    async def _serve(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with contextlib.closing(sink), log_and_ignore(EOFError, OSError, ProtocolError):
            while True:
                await self._hear(await frames.receive(rank.FromWorker, source), sink)
        self.debugging.forget(sink)

    async def _hear(self, message: rank.FromWorker, sink: asyncio.StreamWriter) -> None:
        match message:
            case rank.Raised(traceback, facts):
                self._take_facts(facts)
                self._update(raised=traceback, **self._circumstances())
            case rank.ScriptEnded(facts):
                self._take_facts(facts)
            case rank.Trained(training):
                self._update(training=training)
            case rank.Caution(caution):
                self._update(caution=caution)
            case rank.Inspectable() | rank.StackSample():
                self.inspector.hear(message, sink)
            case Breakpoint() | Profilable():
                self.debugging.hear(message, sink)
            case Blob():
                self._deliver(message)
            case LoopStatus():
                self._loop_status(message, sink)

    def _show_breakpoint(self, stop: Breakpoint | None) -> None:
        self._context.pipes.drain()  # what it printed on its way there comes first
        self._update(breakpoint=stop)

    def _take_facts(self, facts: RankFacts | None) -> None:
        self._context.pipes.drain()
        # They go with the next status, which its exit is about to cause.
        self.status = replace(self.status, facts=facts and self.inspector.ended(facts))

    def _deliver(self, blob: Blob) -> None:
        self._context.uplink.spool.add(blob)
        is_last = blob.offset + len(blob.data) == blob.size
        if is_last and blob.name == result_blob(self.order.id):
            self._update(returned=True)

    def _loop_status(self, loop: LoopStatus, channel: asyncio.StreamWriter) -> None:
        self._context.pipes.drain()  # what it wrote so far, it wrote under its old rank
        if loop.attempt:
            self._label = Label(self._label.job, loop.attempt, loop.rank)
        self._channel = channel
        seat = self.order.loop_order and self.order.loop_order.seat
        is_regrouping = seat and (seat.attempt > loop.attempt or loop.phase == "forming")
        # Chaos must know at once that shards are without their copies.
        self._update(loop=loop, in_passing=bool(is_regrouping) and not loop.sharded)
        self._guide()

    def _guide(self) -> None:
        order, notice_at = self.order.loop_order, self._context.notice.given_at
        if order and notice_at:
            order = replace(order, save_at=notice_at)
        if self._channel and not self._channel.is_closing() and order != self._guided:
            self._guided = order
            self._channel.write(frames.pack(self._guided))

    def _update_details(self, kind: type[RuntimeData], **changes: Any) -> None:
        details: Any = self.status.details_as(kind)
        self._update(details=replace(details, **changes))

    def _update(self, in_passing: bool = False, **changes: Any) -> None:
        for name in changes.keys() & _LOGGED:
            _log.debug("Worker %d: %s=%r", self.order.id, name, changes[name])
        self.status = replace(self.status, **changes)
        if in_passing:
            self._context.uplink.status_changed_in_passing()
        else:
            self._context.uplink.status_changed()
