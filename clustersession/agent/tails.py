"""Follows a file that another program writes."""

import os

from clustersession.agent.lines import Lines
from clustersession.model.debug import log_and_ignore

_MOST_BYTES = 4 << 20  # in one look


class Tail:
    def __init__(self, path: str, offset: int = 0) -> None:
        self.path, self._offset, self._lines = path, offset, Lines()

    def read(self, last: bool = False) -> bytes:
        """The lines that have become whole. The file is opened anew, since it may be rotated."""
        data = b""
        with log_and_ignore(OSError):
            size = os.stat(self.path).st_size
            if size != self._offset:
                with open(self.path, "rb") as file:
                    file.seek(self._offset if size > self._offset else 0)
                    data = file.read(16 * _MOST_BYTES if last else _MOST_BYTES)
                    self._offset = file.tell()
        return self._lines.feed(data) + (self._lines.finish() if last else b"")
