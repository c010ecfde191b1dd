"""Shows the ranks' output as it comes: equal lines once, and one progress bar."""

import json
import math
import time
from collections import deque
from collections.abc import Iterable, Sequence

from clustersession.client.floods import FloodGate
from clustersession.client.logs import Line
from clustersession.client.merging import Merged, Merger, bar_name, likeness
from clustersession.client.screens import find_screen
from clustersession.model.display import Shown
from clustersession.model.words import printable, ranges
from clustersession.protocol import codec

_NOTICE = codec.to_line(Shown("notice")).decode().partition('"data"')[0]


class Transcript:
    def __init__(self) -> None:
        self._screen, self._merger = find_screen(), Merger()
        self._gate = FloodGate()
        self._notices: deque[tuple[float, str]] = deque()
        self.ranks = 0  # how many ranks print, where that is known

    def add(self, lines: Iterable[Line]) -> None:
        self._add(self._gate.let_through(lines, time.monotonic()))

    def _add(self, lines: Iterable[Line]) -> None:
        now = time.monotonic()
        for line in lines:
            if line.stream == "shown" and line.text.startswith(_NOTICE):
                self.notice(_shown(line).data["text/plain"])
            elif line.role:  # such processes have little in common
                self._screen.write(line.stream, f"[{line.author}] {line.text}")
            else:
                self._merger.add([line], now)

    def notice(self, message: str) -> None:
        self._notices.append((time.monotonic(), printable(message)))
        self._show_notices()

    def update(self, unfinished: Sequence[Line]) -> None:
        for merged in self._merger.take(self.ranks, time.monotonic(), unfinished):
            self._show(merged)
        self._show_notices()
        if lines := [line for line in unfinished if line.text.strip()]:
            first = min(lines, key=lambda line: (bar_name(line) is None, line.rank))
            alike = {line.rank for line in lines if likeness(line) == likeness(first)}
            self._screen.draw(f"[{first.role or ranges(alike)}] {first.text}")
        elif self._merger.holds_bar():
            self._screen.flush()
        else:
            self._screen.draw("")

    def flush(self) -> None:
        self._add(self._gate.sum_up())
        for merged in self._merger.take(self.ranks, math.inf):
            self._show(merged)
        self._show_notices()
        self._screen.flush()

    def close(self) -> None:
        self.flush()
        self._screen.close()

    def _show_notices(self) -> None:
        """Show each notice after the lines that came before it."""
        while self._notices and self._notices[0][0] < self._merger.holding_since():
            self._screen.notice(self._notices.popleft()[1])

    def _show(self, merged: Merged) -> None:
        label, line = f"[{ranges(merged.ranks)}] ", merged.line
        if line.stream == "shown":
            self._screen.show(label, _shown(line))
        elif bar_name(line) is not None:
            self._screen.finish_bar(line.stream, label + line.text)
        else:
            self._screen.write(line.stream, label + line.text)


def _shown(line: Line) -> Shown:
    if not line.text.startswith("{"):  # the log's own notice of a gap
        return Shown("display", {"text/plain": line.text})
    shown: Shown = codec.decode(Shown, json.loads(line.text))
    return shown
