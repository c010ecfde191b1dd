"""Cuts a stream of bytes into lines, as a terminal would show them."""

import re

MAX_LINE_BYTES = 1 << 20
_NESTED_BAR = re.compile(rb"\n+(\r[^\r\n]*?)(?:\x1b\[A)+")  # tqdm goes down, draws, and goes up
_LINE_END = re.compile(rb"\r+\n")
_OVERWRITTEN = re.compile(rb"^[^\n]*\r(?!\r*\Z)", re.MULTILINE)


class Lines:
    def __init__(self) -> None:
        self._rest = b""

    @property
    def unfinished(self) -> bytes:
        return self._rest.rstrip(b"\r")

    def feed(self, data: bytes) -> bytes:
        """The lines that are now whole. Of a line that is redrawn, only the last state is kept."""
        text = self._rest + data
        if b"\r" in text:
            text = _OVERWRITTEN.sub(b"", _LINE_END.sub(b"\n", _NESTED_BAR.sub(rb"\1", text)))
        whole, newline, self._rest = text.rpartition(b"\n")
        return whole + newline + (self.finish() if len(self._rest) >= MAX_LINE_BYTES else b"")

    def finish(self) -> bytes:
        last, self._rest = self.unfinished, b""
        return last + b"\n" if last else b""
