"""Log bytes go to append-only segments, which the database indexes.

A position names a segment in its high bits, and an offset in its low ones.
"""

import os
from pathlib import Path

SEGMENT_BYTES = 64 << 20
SEGMENTS = 32  # the oldest is dropped to make room
ROW_BYTES = 64  # what a chunk takes in the index, which counts toward the cap
_OFFSET_BITS = 32


def segment_path(folder: Path, segment: int) -> Path:
    return folder / "logs" / f"{segment:06}.log"


def segment_of(position: int) -> int:
    return position >> _OFFSET_BITS


def start_of(segment: int) -> int:
    return segment << _OFFSET_BITS


def read(folder: Path, start: int, end: int) -> bytes:
    """Both lie in one segment."""
    segment = segment_of(end)
    file = os.open(segment_path(folder, segment), os.O_RDONLY)
    try:
        return os.pread(file, end - start, start - start_of(segment))
    finally:
        os.close(file)


class LogFiles:
    def __init__(self, folder: Path, end: int, chunks: int) -> None:
        """Go on after the last indexed byte, in a segment that has so many chunks.

        Anything beyond it will be sent again.
        """
        (folder / "logs").mkdir(exist_ok=True)
        self._folder = folder
        self._open(end, chunks)
        self._oldest = min(int(path.stem) for path in (folder / "logs").glob("*.log"))

    @property
    def floor(self) -> int:
        """What lies before this position is over the cap."""
        return start_of(segment_of(self.end) - SEGMENTS + 1)

    @property
    def is_over_cap(self) -> bool:
        return start_of(self._oldest) < self.floor

    def append(self, data: bytes) -> int:
        """The position of its end."""
        if self._size + ROW_BYTES * self._chunks >= SEGMENT_BYTES:
            full = self._file
            self._open(start_of(segment_of(self.end) + 1), 0)
            os.close(full)
        written = 0
        while written < len(data):
            written += os.pwrite(self._file, data[written:], self._size + written)
        return self.skip(written)

    def skip(self, size: int = 1) -> int:
        """A position of its own, for a chunk without bytes."""
        self.end += size
        self._chunks += 1
        return self.end

    def drop_before(self, position: int) -> None:
        while self._oldest < segment_of(position):
            segment_path(self._folder, self._oldest).unlink(missing_ok=True)
            self._oldest += 1

    def close(self) -> None:
        os.close(self._file)

    @property
    def _size(self) -> int:
        return self.end - start_of(segment_of(self.end))

    def _open(self, end: int, chunks: int) -> None:
        path = segment_path(self._folder, segment_of(end))
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        self.end, self._chunks = end, chunks
        os.ftruncate(self._file, self._size)
