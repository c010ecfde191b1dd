"""Folds what several ranks print alike into one line."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from clustersession.client.logs import Line

HOLD_SECONDS = 0.75  # for the other ranks to print a line too
_SHOWN_SECONDS = 5.0  # for the first display, which often follows a slow import
_BAR = re.compile(  # of tqdm
    r"(?P<name>.*?) *(\d+%\|.*\| \S+|[\d.]+\w+) \[[\d:]+(<[\d:?]+)?, +[^,\]]*(/s|s/\w+)\b.*\] *"
)
_NUMBER = re.compile(r"-?[\d.]+(e-?\d+)?")
_LONGEST_BAR = 1000

_Key = tuple[str, str]


class Merged(NamedTuple):
    ranks: list[int]
    line: Line  # the lowest rank's


class _Held(NamedTuple):
    key: _Key
    line: Line
    since: float
    patience: float

    def is_due(self, now: float) -> bool:
        return now - self.since >= self.patience


def bar_name(line: Line) -> str | None:
    """If the line is a progress bar: what is equal in all its states, and on all ranks."""
    possible = len(line.text) < _LONGEST_BAR and line.text.rstrip().endswith("]")
    bar = _BAR.fullmatch(line.text) if possible else None
    return _NUMBER.sub("", bar["name"]) if bar else None


class Merger:
    """Each rank's lines keep their order. One that all ranks have printed is passed on at once."""

    def __init__(self) -> None:
        self._queues: defaultdict[int, deque[_Held]] = defaultdict(deque)
        self._keys: defaultdict[int, Counter[_Key]] = defaultdict(Counter)
        self._has_shown = False
        self._above: dict[int, _Key] = {}

    def add(self, lines: Iterable[Line], now: float) -> None:
        for line in lines:
            key = likeness(line)
            if key[0] != "bar" and line.text[:1].isspace():
                # A matrix's rows are alike only as long as those above them were.
                key = (key[0], f"{hash(self._above.get(line.rank))}{key[1]}")
            self._above[line.rank] = key
            first_display = line.stream == "shown" and not self._has_shown
            self._queues[line.rank].append(
                _Held(key, line, now, _SHOWN_SECONDS if first_display else HOLD_SECONDS)
            )
            self._keys[line.rank][key] += 1

    def take(self, ranks: int, now: float, unfinished: Sequence[Line] = ()) -> Iterator[Merged]:
        """What need not wait longer for any of that many ranks."""
        moving = {key for key in map(likeness, unfinished) if key[0] == "bar"}
        while heads := {rank: queue[0] for rank, queue in sorted(self._queues.items()) if queue}:
            chosen = self._next(heads, ranks, now, moving)
            if chosen is None:
                return
            alike = [rank for rank, head in heads.items() if head.key == chosen.key]
            for rank in alike:
                self._queues[rank].popleft()
                self._keys[rank][chosen.key] -= 1
                if not self._keys[rank][chosen.key]:
                    del self._keys[rank][chosen.key]
            self._has_shown |= chosen.line.stream == "shown"
            yield Merged(alike, heads[alike[0]].line)

    def holding_since(self) -> float:
        return min((queue[0].since for queue in self._queues.values() if queue), default=math.inf)

    def holds_bar(self) -> bool:
        return any(queue and queue[0].key[0] == "bar" for queue in self._queues.values())

    def _next(
        self, heads: dict[int, _Held], ranks: int, now: float, moving: set[_Key]
    ) -> _Held | None:
        first = next(iter(heads.values()))
        if len(heads) >= ranks > 0 and all(head.key == first.key for head in heads.values()):
            return first
        free = [head for head in heads.values() if head.key not in moving]
        if not any(head.is_due(now) for head in free):
            return None
        earliest = min(head.line.time for head in free)

        def priority(head: _Held) -> tuple[bool, bool, bool]:
            comes_later = any(
                other.key != head.key and self._keys[rank][head.key]
                for rank, other in heads.items()
            )
            return comes_later, not head.is_due(now), head.line.time > earliest + HOLD_SECONDS

        return min(free, key=priority)


def likeness(line: Line) -> _Key:
    name = None if line.stream == "shown" else bar_name(line)
    return (line.stream, line.text) if name is None else ("bar", name)
