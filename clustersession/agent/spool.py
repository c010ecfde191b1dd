"""Keeps records until the controller has stored them: in memory at first, then on disk."""

import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from clustersession.model.cells import CellNews
from clustersession.model.orders import Label
from clustersession.model.records import Output, Parcel, Record
from clustersession.wire import frames
from clustersession.wire.link import Batch

MEMORY_BYTES = 4 << 20
DISK_BYTES = 1 << 30


@dataclass(frozen=True, slots=True)
class _OnDisk:
    offset: int
    size: int


class Spool:
    def __init__(self, path: str, on_record: Callable[[], None]) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._on_record = on_record
        self._open: list[Record] = []
        self._batches: deque[bytes | _OnDisk] = deque()
        self._in_memory = self._on_disk = self._disk_end = 0
        self._dropped: dict[tuple[int, Label], int] = {}  # lines, by worker
        self.last = 0  # the newest batch's number

    def add(self, record: Record) -> None:
        self._open.append(record)
        self._on_record()

    def seal(self) -> None:
        """Make a batch of the records so far."""
        records, self._open = self._open, []
        if not records and not self._dropped:
            return
        frame = frames.pack(Batch(self.last + 1, (*self._gap_notices(), *records)))
        kept = self._keep(frame, precious=any(isinstance(r, Parcel | CellNews) for r in records))
        if kept is not None:
            self._batches.append(kept)
            self._dropped.clear()
            self.last += 1
            return
        for record in records:
            if isinstance(record, Output):
                key = (record.worker, record.label)
                self._dropped[key] = self._dropped.get(key, 0) + record.lines.count(b"\n")

    def frame_after(self, number: int) -> bytes | None:
        if number >= self.last:
            return None
        batch = self._batches[number - self.last]
        return batch if isinstance(batch, bytes) else os.pread(self._file, batch.size, batch.offset)

    def forget_through(self, number: int) -> None:
        while self.forgotten < min(number, self.last):
            batch = self._batches.popleft()
            if isinstance(batch, bytes):
                self._in_memory -= len(batch)
            else:
                self._on_disk -= batch.size
        if self._disk_end and not self._on_disk:
            os.ftruncate(self._file, 0)
            self._disk_end = 0

    @property
    def forgotten(self) -> int:
        return self.last - len(self._batches)

    def _keep(self, frame: bytes, precious: bool) -> bytes | _OnDisk | None:
        if self._in_memory + len(frame) > MEMORY_BYTES:
            if (precious or self._disk_end < DISK_BYTES) and (place := self._write(frame)):
                return place
            if not precious:
                return None
        self._in_memory += len(frame)
        return frame

    def _write(self, frame: bytes) -> _OnDisk | None:
        try:
            if os.pwrite(self._file, frame, self._disk_end) < len(frame):
                return None
        except OSError:
            return None
        place = _OnDisk(self._disk_end, len(frame))
        self._disk_end += place.size
        self._on_disk += place.size
        return place

    def _gap_notices(self) -> list[Output]:
        text = b"[%d lines were dropped here: the node had no room left to keep them.]\n"
        return [
            Output(time.time(), worker, label, "notice", text % lines)
            for (worker, label), lines in self._dropped.items()
        ]
