"""Finds a message that comes again and again with other numbers, so that views can fold it."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from clustersession.client.logs import Line

Key = tuple[int, str, str]
_NUMBER = re.compile(r"0x[0-9a-f]+|\b[0-9a-f]{8,}\b|\d+")
_SENTENCE = re.compile(r"(?:[A-Za-z]{2}[^A-Za-z]+.*?){2}[A-Za-z]{2}")
_MARKED = re.compile(r"(?i:warn)|\bERROR\b|Error:|^\W*[WE]\d{1,4}\b")
_COMPLAINT = re.compile(r"fail|retry|wait|timed? ?out|unable|cannot|could not|refused", re.I)
_PROGRESS = re.compile(r"\b(step|epoch|iter\w*|loss|acc\w*)\b", re.IGNORECASE)
_MOST_PATTERNS = 10_000
_TELL_SECONDS = 30.0


@dataclass(frozen=True)
class _Allowance:
    """How often one process may print one message before it counts as a flood."""

    burst: int
    seconds_apart: float


_FOR_COMPLAINTS, _FOR_OTHERS = _Allowance(10, 60.0), _Allowance(50, 0.5)


class Floods:
    def __init__(self) -> None:
        self._allowances: dict[Key, _Allowance | None] = {}
        self._used: dict[tuple[Key, str], tuple[float, float]] = {}  # how much, and when
        self._until: dict[Key, float] = {}

    def keys(self, lines: Sequence[Line]) -> list[Key | None]:
        """For each line the flood that it is part of, if any. Call it with lines in order."""
        if len(self._allowances) > _MOST_PATTERNS:
            self._allowances, self._used = {}, {}
        keys = [(line.job, line.stream, _NUMBER.sub("0", line.text[:300])) for line in lines]
        for key, line in zip(keys, lines, strict=True):
            self._count(key, line)
        return [
            key if line.time <= self._until.get(key, -math.inf) else None
            for key, line in zip(keys, lines, strict=True)
        ]

    def _count(self, key: Key, line: Line) -> None:
        if key not in self._allowances:
            self._allowances[key] = _allowance_for(key)
        if allowance := self._allowances[key]:
            used, then = self._used.get((key, line.author), (0.0, line.time))
            used = max(0.0, used - (line.time - then) / allowance.seconds_apart) + 1
            self._used[key, line.author] = (min(used, allowance.burst + 1), line.time)
            if used > allowance.burst:
                self._until[key] = line.time + 2 * allowance.seconds_apart


def _allowance_for(key: Key) -> _Allowance | None:
    """Figures, tables and the progress of training are what people read a log for."""
    _, stream, text = key
    if stream == "shown":
        return None
    if _MARKED.search(text):
        return _FOR_COMPLAINTS
    if _PROGRESS.search(text):
        return None
    return (
        _FOR_COMPLAINTS
        if _COMPLAINT.search(text)
        else _FOR_OTHERS
        if _SENTENCE.search(text)
        else None
    )


class Folding:
    """Folds each flood into one line, at the place where it began, with its latest text."""

    def __init__(self) -> None:
        self._floods, self._places = Floods(), itertools.count()
        self._rows: dict[Key | int, tuple[Line, int]] = {}

    def add(self, lines: Sequence[Line], keep: int | None = None) -> list[Line]:
        """Returns all so far, or so many of the last."""
        for key, line in zip(self._floods.keys(lines), lines, strict=True):
            place = key or next(self._places)
            self._rows[place] = (line, self._rows.get(place, (line, 0))[1] + 1)
        self._rows = dict(list(self._rows.items())[-keep:]) if keep else self._rows
        return [_counted(*row) for row in self._rows.values()]


def folded(lines: Sequence[Line]) -> list[Line]:
    return Folding().add(lines)


class FloodGate:
    """Folds floods for a view that cannot take back what it has shown."""

    def __init__(self) -> None:
        self._floods = Floods()
        self._held: dict[Key, tuple[Line, int, float]] = {}  # the latest, how many, and since when

    def let_through(self, lines: Iterable[Line], now: float) -> list[Line]:
        lines, passed = list(lines), []
        for key, line in zip(self._floods.keys(lines), lines, strict=True):
            if key is None or key not in self._held:
                passed.append(line)
            if key:
                _, count, since = self._held.get(key, (line, -1, now))
                self._held[key] = (line, count + 1, since)
        return passed + self.sum_up(now)

    def sum_up(self, now: float = math.inf) -> list[Line]:
        sums = []
        for key, (line, count, since) in list(self._held.items()):
            if now - since >= _TELL_SECONDS and count:
                sums.append(_counted(line, count))
                self._held[key] = (line, 0, now)
            elif now - since >= _TELL_SECONDS:
                del self._held[key]
        return sums


def _counted(line: Line, count: int) -> Line:
    return line if count == 1 else line._replace(text=f"{line.text}  [{count} such lines]")
