"""Cuts a stream of bytes into lines, as a terminal would show them."""

import re

MAX_LINE_BYTES = 1 << 20
PREVIEW_BYTES = 16 << 10  # of an unfinished line, which is sent again whenever it grows
_CUT = b" [%d more bytes were dropped: a line is cut at 1 MiB.]"
# Each pattern takes linear time, also on a megabyte of one character.
_RETURNS = re.compile(rb"\r\r+")
_NESTED_BAR = re.compile(rb"\n(?<!\n\n)\n*(\r[^\r\n]*?)(?:\x1b\[A)+")  # tqdm: down, draw, and up
_OVERWRITTEN = re.compile(rb"^[^\n]*\r(?!\Z)", re.MULTILINE)
# Ranks get the store's address as a number. Where no DNS answers for it, torch says so and goes on.
_NO_HOSTNAME = b"[c10d] The hostname of the client socket cannot be retrieved"
_ABOUT_HOSTNAME = re.compile(
    rb"\[W\d+ [\d:.]+ socket\.cpp:\d+\] %b\. err=-?\d+\n" % re.escape(_NO_HOSTNAME)
)


class Lines:
    def __init__(self) -> None:
        self._rest = b""
        self._dropped = 0  # bytes of the unfinished line

    @property
    def unfinished(self) -> bytes:
        """The line that has not ended yet. A long one is shortened in the middle."""
        line, half = self._rest.removesuffix(b"\r"), PREVIEW_BYTES // 2
        if len(line) > PREVIEW_BYTES:
            line = line[:half] + b" [...] " + line[-half:]
        return self._marked(line)

    def feed(self, data: bytes) -> bytes:
        """The lines that are now whole. Of a line that is redrawn, only the last state is kept."""
        if len(data) > MAX_LINE_BYTES:  # so that only a piece's first line can be too long
            starts = range(0, len(data), MAX_LINE_BYTES)
            return b"".join(self.feed(data[start : start + MAX_LINE_BYTES]) for start in starts)
        ended = b""
        if len(self._rest) + len(data) > MAX_LINE_BYTES or self._dropped:
            ended, data = self._cut(data)
        text = self._rest + data
        if b"\r" in text:
            text = _NESTED_BAR.sub(rb"\1", _RETURNS.sub(b"\r", text))
            text = _OVERWRITTEN.sub(b"", text.replace(b"\r\n", b"\n"))
        if _NO_HOSTNAME in text:
            text = _ABOUT_HOSTNAME.sub(b"", text)
        whole, newline, self._rest = text.rpartition(b"\n")
        return ended + whole + newline

    def finish(self) -> bytes:
        last = self._marked(self._rest.removesuffix(b"\r"))
        self._rest, self._dropped = b"", 0
        return last + b"\n" if last else b""

    def _cut(self, data: bytes) -> tuple[bytes, bytes]:
        """Add to a long line. Returns it if it has ended, and the data that follows."""
        more, newline, following = data.partition(b"\n")
        text = self._rest + more
        _, redrawn, line = text.rstrip(b"\r").rpartition(b"\r")
        self._dropped = (0 if redrawn else self._dropped) + max(0, len(line) - MAX_LINE_BYTES)
        self._rest = line[:MAX_LINE_BYTES] + (b"\r" if text.endswith(b"\r") else b"")
        return (self.finish() or b"\n") if newline else b"", following

    def _marked(self, line: bytes) -> bytes:
        return line + _CUT % self._dropped if self._dropped else line
