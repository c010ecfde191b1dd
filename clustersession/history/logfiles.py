"""Log bytes go to append-only segments, which the database indexes."""

import os
from pathlib import Path

SEGMENT_BYTES = 64 << 20
SEGMENTS = 32  # the oldest is dropped to make room


def segment_path(folder: Path, segment: int) -> Path:
    return folder / "logs" / f"{segment:06}.log"


class LogFiles:
    def __init__(self, folder: Path, segment: int, size: int) -> None:
        """Go on after the last indexed byte. Anything beyond it will be sent again."""
        (folder / "logs").mkdir(exist_ok=True)
        self._folder = folder
        self._open(segment, size)

    def append(self, data: bytes) -> tuple[int, int]:
        """The segment and offset where the data now is."""
        if self._size >= SEGMENT_BYTES:
            full = self._file
            self._open(self.segment + 1, 0)
            os.close(full)
        offset, written = self._size, 0
        while written < len(data):
            written += os.pwrite(self._file, data[written:], offset + written)
        self._size += written
        return self.segment, offset

    def drop_oldest(self) -> int | None:
        """Remove the segment that is over the cap, if there is one, and say which."""
        oldest = self.segment - SEGMENTS
        path = segment_path(self._folder, oldest)
        if oldest < 0 or not path.exists():
            return None
        path.unlink()
        return oldest

    def close(self) -> None:
        os.close(self._file)

    def _open(self, segment: int, size: int) -> None:
        self._file = os.open(segment_path(self._folder, segment), os.O_WRONLY | os.O_CREAT, 0o600)
        os.ftruncate(self._file, size)
        self.segment, self._size = segment, size
