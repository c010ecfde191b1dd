"""Makes each second's point for the charts, and knows how long each rank's steps take."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from clustersession.model.metrics import LOAD_METRICS, STEP_TIME
from clustersession.model.orders import NO_JOB, NO_RANK, Label
from clustersession.model.records import Report
from clustersession.model.snapshot import RankView, Snapshot
from clustersession.model.trends import REPORTED, Point, spread_of

_NOISE = {metric.name: metric.noise for metric in LOAD_METRICS}


@dataclass
class _Pace:
    step: int
    time: float
    latest: tuple[int, float]
    seconds: float | None = None


@dataclass
class Trends:
    paces: dict[Label, _Pace] = field(default_factory=dict)
    _reported: dict[Label, dict[str, list[float]]] = field(default_factory=dict)  # this second

    def add(self, label: Label, report: Report) -> None:
        for name, value in report.values.items():
            self._reported.setdefault(label, {}).setdefault(name, []).append(value)
        if report.step is not None:
            now = (report.step, report.time)
            pace = self.paces.setdefault(label, _Pace(*now, latest=now))
            pace.latest = now if report.step > pace.latest[0] else pace.latest

    def step_seconds(self, label: Label) -> float | None:
        pace = self.paces.get(label)
        return pace.seconds if pace else None

    def take_point(self, snapshot: Snapshot, now: float) -> Point | None:
        by_name: defaultdict[str, dict[int, float]] = defaultdict(dict)
        reported, self._reported, not_finite = self._reported, {}, set()
        for label, values in reported.items():
            for name, each in values.items():
                if math.isfinite(mean := sum(each) / len(each)):
                    by_name[REPORTED + name][label.rank] = mean
                else:
                    not_finite.add(REPORTED + name)
        for label, pace in self.paces.items():
            if pace.latest[0] > pace.step:
                pace.seconds = (pace.latest[1] - pace.time) / (pace.latest[0] - pace.step)
                by_name[STEP_TIME.name][label.rank] = pace.seconds
                pace.step, pace.time = pace.latest
        silent = {node.node for node in snapshot.nodes if node.state == "unreachable"}
        ranks = [rank for rank in snapshot.at_work if rank.node not in silent]
        sharing = Counter(
            rank.rank for rank in ranks
        )  # a runtime's own processes can, or have none
        for rank in ranks:
            number = rank.rank if sharing[rank.rank] == 1 and rank.rank != NO_RANK else rank.pid
            for name, value in _loads(rank):
                by_name[name][number] = value
        if not by_name:
            return None
        job = max([*(rank.job for rank in ranks), *(label.job for label in reported), NO_JOB])
        step = snapshot.jobs[job - 1].step if job else None
        spreads = {name: spread_of(by_name[name], _NOISE.get(name, 0)) for name in by_name}
        return Point(now, job, step, spreads, tuple(sorted(not_finite)))


def _loads(rank: RankView) -> Iterator[tuple[str, float]]:
    for metric in LOAD_METRICS:
        if (value := getattr(rank.load, metric.name)) is not None:
            yield metric.name, value
