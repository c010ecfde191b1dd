"""One worker, as its agent sees it, from its start until its whole tree is gone."""

import asyncio
import contextlib
import functools
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from clustersession.agent.family import Family, Root
from clustersession.agent.launching import Launcher, either
from clustersession.agent.lines import Lines
from clustersession.agent.pump import Pump
from clustersession.agent.sampling import GpuWatcher, Meter
from clustersession.agent.stacks import Inspector
from clustersession.agent.uplink import Uplink
from clustersession.agent.vitals import Nurse
from clustersession.host.processes import Process
from clustersession.model.errors import ProtocolError
from clustersession.model.orders import NO_RANK, Guidance, Label, WorkerOrder
from clustersession.model.records import (
    Output,
    Parcel,
    Pressure,
    Reports,
    Sample,
    Stream,
    result_parcel,
)
from clustersession.model.status import LoopStatus, WorkerStatus
from clustersession.wire import frames, rank

_TAIL_BYTES = 16 << 10
_LINGER_SECONDS = 1.0  # for a finished rank's children, such as a `tee`
_CANNOT_START = 127


class Refusal(Exception):
    """Why a worker cannot be started."""


@dataclass(frozen=True)
class Workshop:
    """What the workers of a node share."""

    folder: str
    family: Family
    launcher: Launcher
    pump: Pump
    uplink: Uplink


class Worker:
    def __init__(self, shop: Workshop, order: WorkerOrder) -> None:
        self.order, self._label = order, order.label
        self.status = WorkerStatus(order.id)
        self.root: Root | None = None
        self._meter = Meter()
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._shop = shop
        self._folder = f"{shop.folder}/w{order.id}"
        self.inspector, self._nurse = Inspector(self._folder), Nurse()
        self._lines: dict[Stream, Lines] = {"stdout": Lines(), "stderr": Lines()}
        self._reports = Lines()
        self._tail, self._tail_at = b"", 0.0
        self._stop: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        self._staged: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._reordered = asyncio.Event()
        self._channel: asyncio.StreamWriter | None = None
        self._guided: Guidance | None = None

    @property
    def label(self) -> Label:
        return self._label

    @property
    def is_busy(self) -> bool:
        return True

    def obey(self, order: WorkerOrder) -> None:
        self.order = order
        self._reordered.set()
        if order.stop_within is not None:
            self.stop(order.stop_within)
        if not order.staging and not self._staged.done():
            self._staged.set_result(None)
        self._guide()

    def stop(self, within: float) -> None:
        if not self._stop.done():
            self._stop.set_result(within)

    async def live(self) -> None:
        await either(self._staged, self._stop)
        with contextlib.ExitStack() as leftovers:
            refusal = self.order.refusal
            try:
                if not refusal and not self._stop.done():
                    await self._furnish(leftovers)
                    if await self._prepared(leftovers):
                        await self._run(leftovers)
            except Refusal as error:
                refusal = str(error)
            except OSError as error:
                refusal = f"{error.filename or self.order.program.target}: {error.strerror}"
            if refusal:
                self._update(exit=_CANNOT_START, refusal=refusal)
            self.hand_in_output()
        self._update(gone=True)

    def samples(self, tree: Sequence[Process], gpus: GpuWatcher) -> Iterator[Sample]:
        if self.label.rank != NO_RANK:
            load = self._meter.measure(tree, gpus.reading(self.order.local_rank))
            if self.root and (memory := self._nurse.saw(self.root.pid, load)):
                self._shop.uplink.spool.add(Pressure(self.label, memory))
            yield Sample(time.time(), self.label, load)

    def processes(self) -> dict[int, Label]:
        """Those whose stacks count, by pid."""
        return {self.root.pid: self.label} if self.root and not self.root.exit.done() else {}

    def hand_in_output(self) -> None:
        self._shop.pump.drain()
        for stream, lines in self._lines.items():
            if last := lines.finish():
                self._shop.uplink.spool.add(
                    Output(time.time(), self.order.id, self.label, stream, last)
                )

    async def _furnish(self, leftovers: contextlib.ExitStack) -> None:
        pump = self._shop.pump
        os.mkdir(self._folder)
        leftovers.callback(shutil.rmtree, self._folder, ignore_errors=True)
        server = await asyncio.start_unix_server(self._serve, f"{self._folder}/{rank.SOCKET}")
        leftovers.callback(server.close)
        os.mkfifo(f"{self._folder}/{rank.REPORTS}")
        reports = os.open(f"{self._folder}/{rank.REPORTS}", os.O_RDWR)  # so that it never ends
        leftovers.callback(pump.remove, reports)
        pump.add(reports, self._report)

    async def _prepared(self, leftovers: contextlib.ExitStack) -> bool:
        """False if it is stopped first."""
        preparing = asyncio.create_task(self._prepare(leftovers))
        await either(preparing, self._stop)
        preparing.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await preparing
        return not self._stop.done()

    async def _prepare(self, leftovers: contextlib.ExitStack) -> None:
        """The job's files are there. Returns when the process may start, or raises Refusal."""
        await self._until(lambda: not self.order.waits_for)

    async def _until(self, ordered: Callable[[], object]) -> None:
        while not ordered():
            self._reordered.clear()
            await self._reordered.wait()

    def _launch_order(self) -> WorkerOrder:
        return self.order

    async def _run(self, leftovers: contextlib.ExitStack) -> None:
        shop, pump, order = self._shop, self._shop.pump, self._launch_order()
        with contextlib.ExitStack() as theirs:
            streams = []
            for stream in self._lines:
                source, sink = os.pipe()
                leftovers.callback(pump.remove, source)
                theirs.callback(os.close, sink)
                pump.add(source, functools.partial(self._output, stream))
                streams.append(sink)
            launched = await shop.launcher.launch(order, self._folder, streams, self._stop)
        if launched:
            await self._attend(*launched)

    async def _attend(self, root: Root, warm: bool) -> None:
        self.root = root
        self._update(pid=root.pid, warm=warm)
        self.started.set_result(None)
        await either(root.exit, self._stop)
        if root.exit.done():
            self._exited(root.exit.result())
            patience = _LINGER_SECONDS if root.exit.result() == 0 else 0
        else:
            deadline = time.monotonic() + self._stop.result()
            root.ask_to_end(signal.Signals[self.order.signal])
            await asyncio.wait([root.exit], timeout=self._stop.result())
            patience = deadline - time.monotonic()
        await self._shop.family.end_tree(root, max(0, patience))

    def _exited(self, code: int) -> None:
        self._shop.pump.drain()
        frozen = self.root is not None and self.root.frozen
        self._update(exit=code, frozen=frozen, **self._circumstances() if code else {})

    def _circumstances(self) -> dict[str, Any]:
        tail = (self._tail + self._lines["stderr"].unfinished).decode(errors="backslashreplace")
        crash = self.inspector.crash(self.status.pid or 0)
        folder, peak = self.order.program.folder, self.root.peak_rss if self.root else 0
        vitals = self.status.vitals or self._nurse.vitals(folder, peak, self._tail_at, crash)
        return {"tail": tail, "vitals": vitals}

    def _output(self, stream: Stream, data: bytes) -> None:
        lines = self._lines[stream]
        whole = lines.feed(data)
        if stream == "stderr":
            self._tail, self._tail_at = (self._tail + whole)[-_TAIL_BYTES:], time.monotonic()
        record = Output(time.time(), self.order.id, self.label, stream, whole, lines.unfinished)
        self._shop.uplink.spool.add(record)

    def _report(self, data: bytes) -> None:
        if whole := self._reports.feed(data):
            self._shop.uplink.spool.add(Reports(self.label, whole))

    async def _serve(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with contextlib.closing(sink), contextlib.suppress(EOFError, OSError, ProtocolError):
            while True:
                await self._hear(await frames.receive(rank.FromWorker, source), sink)

    async def _hear(self, message: rank.FromWorker, sink: asyncio.StreamWriter) -> None:
        match message:
            case rank.Raised(traceback):
                self._shop.pump.drain()
                self._update(raised=traceback, **self._circumstances())
            case rank.Inspectable() | rank.Whereabouts():
                self.inspector.hear(message, sink)
            case Parcel():
                self._deliver(message)
            case LoopStatus():
                self._loop_status(message, sink)

    def _deliver(self, parcel: Parcel) -> None:
        self._shop.uplink.spool.add(parcel)
        is_last = parcel.offset + len(parcel.data) == parcel.size
        if is_last and parcel.name == result_parcel(self.order.id):
            self._update(returned=True)

    def _loop_status(self, loop: LoopStatus, channel: asyncio.StreamWriter) -> None:
        self._shop.pump.drain()  # what it wrote so far, it wrote under its old rank
        if loop.attempt:
            self._label = Label(self._label.job, loop.attempt, loop.rank)
        self._channel = channel
        self._update(loop=loop)
        self._guide()

    def _guide(self) -> None:
        if self._channel and not self._channel.is_closing() and self.order.guidance != self._guided:
            self._guided = self.order.guidance
            self._channel.write(frames.pack(self._guided))

    def _update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        self._shop.uplink.status_changed()
