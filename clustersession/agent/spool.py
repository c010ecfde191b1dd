"""Keeps records until the controller has stored them: in memory at first, then on disk."""

import os
import shutil
import tempfile
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import IO

from clustersession.model.orders import Label
from clustersession.model.records import Blob, Output, Record, Reports, Sample
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.words import counted
from clustersession.protocol import frames
from clustersession.protocol.agent import Batch

MEMORY_BYTES = 32 << 20  # a flood's worth between two acknowledgements
DISK_BYTES = 1 << 30
FILE_BYTES = 16 << 20  # a file's room is given back when all of it is stored
SPARE_BYTES = 256 << 20  # of the disk, left for the ranks
_HELD_BYTES, _RECORD_BYTES = 64 << 10, 100


@dataclass(frozen=True, slots=True)
class _OnDisk:
    file: IO[bytes]
    offset: int
    size: int


@dataclass
class _Gap:
    """A batch that stands for dropped records. More are counted in it until it is sent."""

    time: float
    dropped: dict[Label, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, record: Record) -> None:
        match record:
            case Output(lines=lines) if lines:
                self.dropped[record.label]["line"] += lines.count(b"\n")
            case Reports(lines=lines):
                self.dropped[record.label]["report"] += lines.count(b"\n")
            case Sample():
                self.dropped[record.label]["load sample"] += 1

    def notices(self) -> tuple[Output, ...]:
        notices = []
        for label, counts in self.dropped.items():
            what = ", ".join(counted(count, kind) for kind, count in sorted(counts.items()))
            text = f"[Dropped here, since the node had no room left to keep them: {what}.]\n"
            notices.append(Output(self.time, 0, label, "notice", text.encode()))
        return tuple(notices)


class Spool:
    def __init__(self, folder: str, on_record: Callable[[], None]) -> None:
        self._folder, self._on_record = folder, on_record
        self._open: list[Record] = []
        self._room = _HELD_BYTES  # in the open batch, while it may wait
        self._batches: deque[bytes | _OnDisk | _Gap] = deque()
        self._ends: dict[IO[bytes], int] = {}  # of the files, the oldest first
        self._in_memory = self._on_disk = 0
        self.last = 0  # the newest batch's number

    def add(self, record: Record) -> None:
        self._open.append(record)
        if isinstance(record, Output | Reports):
            self._room -= len(record.lines) + _RECORD_BYTES
        elif not isinstance(record, Sample):
            self._room = 0
        self._on_record()

    @property
    def can_wait(self) -> bool:
        """Whether the open batch is small, and nobody waits for any of its records."""
        return self._room > 0

    def close_batch(self, join: bool = False) -> None:
        """Make a batch of the records so far."""
        records, self._open, self._room = self._open, [], _HELD_BYTES
        if not records:
            return
        frame = frames.pack(Batch(self.last + 1, tuple(joined(records) if join else records)))
        kept = self._keep(frame, must_keep=any(map(_must_be_kept, records)))
        if kept is not None:
            self._append(kept)
            return
        if not (self._batches and isinstance(gap := self._batches[-1], _Gap)):
            self._append(gap := _Gap(time.time()))
        for record in records:
            gap.add(record)

    def frame_after(self, number: int) -> bytes | None:
        if number >= self.last:
            return None
        batch = self._batches[number - self.last]
        if isinstance(batch, _OnDisk):
            return os.pread(batch.file.fileno(), batch.size, batch.offset)
        if isinstance(batch, _Gap):
            batch = frames.pack(Batch(number + 1, batch.notices()))
            self._batches[number - self.last] = batch
            self._in_memory += len(batch)
        return batch

    def forget_through(self, number: int) -> None:
        while self.forgotten < min(number, self.last):
            batch = self._batches.popleft()
            if isinstance(batch, bytes):
                self._in_memory -= len(batch)
            elif isinstance(batch, _OnDisk):
                self._on_disk -= batch.size
                if batch.offset + batch.size == self._ends[batch.file]:
                    del self._ends[batch.file]
                    batch.file.close()

    @property
    def forgotten(self) -> int:
        return self.last - len(self._batches)

    def _append(self, batch: bytes | _OnDisk | _Gap) -> None:
        self._batches.append(batch)
        self.last += 1

    def _keep(self, frame: bytes, must_keep: bool) -> bytes | _OnDisk | None:
        if self._in_memory + len(frame) > MEMORY_BYTES:
            if (must_keep or self._on_disk < DISK_BYTES) and (place := self._write(frame)):
                return place
            if not must_keep:
                return None
        self._in_memory += len(frame)
        return frame

    def _write(self, frame: bytes) -> _OnDisk | None:
        file, end = next(reversed(self._ends.items()), (None, 0))
        try:
            if shutil.disk_usage(self._folder).free < SPARE_BYTES:
                return None
            if file is None or end >= FILE_BYTES:
                file, end = tempfile.TemporaryFile(buffering=0, dir=self._folder), 0  # noqa: SIM115
            if os.pwrite(file.fileno(), frame, end) < len(frame):
                return None
        except OSError:
            return None
        self._ends[file] = end + len(frame)
        self._on_disk += len(frame)
        return _OnDisk(file, end, len(frame))


def joined(records: list[Record]) -> list[Record]:
    """One record for each rank's reports, and for each run of a stream's lines, at its end's time.

    The controller pays for each record.
    """
    fewer: list[Record] = []
    last: dict[tuple[type, Label], int] = {}  # the place of each rank's last record of a kind
    for record in records:
        if isinstance(record, Output | Reports):
            place = last.get(key := (type(record), record.label))
            if place is not None and (both := _join(fewer[place], record)):
                fewer[place] = both
                continue
            last[key] = len(fewer)
        fewer.append(record)
    return fewer


def _join(earlier: Record, later: Output | Reports) -> Record | None:
    if isinstance(earlier, Output) and isinstance(later, Output):
        is_same = (earlier.worker, earlier.stream) == (later.worker, later.stream)
        return replace(later, lines=earlier.lines + later.lines) if is_same else None
    assert isinstance(earlier, Reports)
    return replace(later, lines=earlier.lines + later.lines)


def _must_be_kept(record: Record) -> bool:
    return isinstance(record, Blob) or (isinstance(record, RuntimeData) and not record.droppable)
