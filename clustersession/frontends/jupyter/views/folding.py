"""Folds repeated log lines into one row, before they cost a page any bandwidth."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from clustersession.client.floods import Floods
from clustersession.client.logs import Line
from clustersession.client.merging import likeness
from clustersession.frontends.jupyter.views.messages import LogRow
from clustersession.model.words import ranges

_OPEN_ROWS = 200  # A line can be folded into one of this many latest rows.
_TOGETHER_SECONDS = 3.0
_TEXT_CHARACTERS = 2000
_LABEL_CHARACTERS = 16


@dataclass
class _Fold:
    id: int
    line: Line
    latest: float
    ranks: Counter[int | str] = field(default_factory=Counter)
    nodes: set[str] = field(default_factory=set)

    def row(self) -> LogRow:
        numbers = [rank for rank in self.ranks if isinstance(rank, int)]
        label = ranges(numbers) if numbers else ",".join(map(str, self.ranks))
        text, short = self.line.text, len(label) <= _LABEL_CHARACTERS or len(self.ranks) == 1
        return LogRow(
            self.id,
            round(self.line.time, 2),
            self.line.stream,
            label if short else f"{len(self.ranks)} ranks",
            self.line.node if len(self.nodes) == 1 else "",
            max(self.ranks.values(), default=1),
            text if len(text) <= _TEXT_CHARACTERS else f"{text[:_TEXT_CHARACTERS]} …",
            self.ranks.total(),
        )


class LineFolder:
    """A line joins the last row like it if it follows that at once, or is another rank's copy.

    A flood has one row, which shows its latest line.
    """

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._open: dict[tuple[object, ...], _Fold] = {}
        self._floods = Floods()
        self._last: dict[int | str, int] = {}  # each rank's row
        self._job = 0

    def add(self, lines: Iterable[Line]) -> list[LogRow]:
        """The rows that are new or have changed."""
        changed: dict[int, _Fold] = {}
        lines = list(lines)
        for line, flood in zip(lines, self._floods.keys(lines), strict=True):
            if line.job and self._job and line.job > self._job:
                self._open.clear()
                heading = line._replace(stream="notice", text=f"Job {line.job} begins.")
                number = next(self._ids)
                changed[number] = _Fold(number, heading, line.time)
            key, self._job = flood or likeness(line), max(self._job, line.job)
            rank = line.author if line.role else line.rank
            fold, last = self._open.get(key), self._last.get(rank, 0)
            copy = fold and last < fold.id and abs(line.time - fold.latest) < _TOGETHER_SECONDS
            if fold and flood:
                fold.line = line
            elif fold is None or not (copy or (last == fold.id and key[0] != "bar")):
                self._open.pop(key, None)
                self._open[key] = fold = _Fold(next(self._ids), line, line.time)
            if len(self._open) > _OPEN_ROWS:
                del self._open[next(iter(self._open))]
            fold.ranks[rank] += 1
            fold.nodes.add(line.node)
            fold.latest, self._last[rank], changed[fold.id] = line.time, fold.id, fold
        return [changed[number].row() for number in sorted(changed)]
