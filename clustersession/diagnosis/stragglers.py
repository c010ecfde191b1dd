"""All ranks of a synchronous job have the same step time. The slow one waits least."""

import statistics
from collections import defaultdict
from collections.abc import Mapping

from clustersession.model.snapshot import Diagnosis
from clustersession.model.status import Split

_WINDOW_SECONDS, _WINDOW_STEPS = 3.0, 5
_WINDOWS = 2  # in a row, to raise the alarm and to end it
_LEAST_SECONDS, _LEAST_SHARE, _LEAST_FACTOR = 0.015, 0.25, 1.5
_ADVICE = {
    "data": "Look at that node's disk and network, or give it more loader workers.",
    "compute": "See whether its GPU or CPUs are shared or throttled, or replace the node.",
}


class StragglerWatch:
    """Watches the step times of one attempt."""

    def __init__(self, now: float) -> None:
        self.diagnosis: Diagnosis | None = None
        self.usual: dict[int, Split] = {}  # by rank, in the last whole window
        self._since = now
        self._window: defaultdict[int, list[Split]] = defaultdict(list)
        self._suspects: list[int | None] = []

    def add(self, rank: int, split: Split) -> None:
        self._window[rank].append(split)

    def review(self, nodes: Mapping[int, str], now: float) -> None:
        """`nodes` has each rank's."""
        enough = nodes and all(len(self._window[rank]) >= _WINDOW_STEPS for rank in nodes)
        if not enough or now - self._since < _WINDOW_SECONDS:
            return
        self.usual = {rank: _median(self._window[rank]) for rank in nodes}
        self._window, self._since = defaultdict(list), now
        suspect = self._suspect()
        self._suspects = [*self._suspects, suspect][-_WINDOWS:]
        if self._suspects != [suspect] * _WINDOWS:
            return
        if suspect is None:
            self.diagnosis = None
        elif self.diagnosis is None or self.diagnosis.rank != suspect:
            self.diagnosis = self._describe(suspect, nodes[suspect])

    def _suspect(self) -> int | None:
        if len(self.usual) < 2:
            return None
        rank = min(self.usual, key=lambda rank: self.usual[rank].wait)
        own, others = self.usual[rank], self._others(rank)
        work = own.data + own.compute
        holds_back = others.wait - own.wait >= max(_LEAST_SECONDS, _LEAST_SHARE * (work + own.wait))
        return (
            rank if holds_back and work >= _LEAST_FACTOR * (others.data + others.compute) else None
        )

    def _others(self, rank: int) -> Split:
        return _median([split for other, split in self.usual.items() if other != rank])

    def _describe(self, rank: int, node: str) -> Diagnosis:
        own, others = self.usual[rank], self._others(rank)
        part = "data" if own.data - others.data > own.compute - others.compute else "compute"
        doing = "loading its data" if part == "data" else "computing"
        summary = (
            f"Rank {rank} on {node} holds the others back: it spends {_time(getattr(own, part))} a "
            f"step {doing}, where they spend {_time(getattr(others, part))} and then wait "
            f"{_time(others.wait)}."
        )
        evidence = "\n".join(
            f"{who}: data {_time(s.data)}, compute {_time(s.compute)}, wait {_time(s.wait)}"
            for who, s in ((f"rank {rank}", own), ("the others", others))
        )
        return Diagnosis("straggler", rank, node, summary, evidence, _ADVICE[part])


def _median(splits: list[Split]) -> Split:
    parts = zip(*((split.data, split.compute, split.wait) for split in splits), strict=True)
    return Split(*map(statistics.median, parts))


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"
