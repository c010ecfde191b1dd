"""Makes each second's points of load and step time, and knows how long each rank's steps take."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from clustersession.model.metrics import LOAD_METRICS, STEP_TIME
from clustersession.model.orders import NO_JOB, NO_RANK, Label
from clustersession.model.records import Report
from clustersession.model.snapshot import Snapshot
from clustersession.model.trends import Point, point_of

_NOISE = {metric.name: metric.noise for metric in LOAD_METRICS}
_ByRank = defaultdict[tuple[int, str], dict[int, float]]  # for each job and metric


@dataclass
class _Pace:
    step: int
    time: float
    latest: tuple[int, float]
    seconds: float | None = None
    was_held: bool = False  # The time until its next step is no step's length.


@dataclass
class Trends:
    paces: dict[Label, _Pace] = field(default_factory=dict)

    def add(self, label: Label, report: Report) -> None:
        if report.step is None:
            return
        now = (report.step, report.time)
        pace = self.paces.setdefault(label, _Pace(*now, latest=now))
        if report.step > pace.latest[0]:
            pace.latest = now
            if pace.was_held:
                (pace.step, pace.time), pace.was_held = now, False

    def step_seconds(self, label: Label) -> float | None:
        pace = self.paces.get(label)
        return pace.seconds if pace else None

    def take_points(self, snapshot: Snapshot, now: float) -> dict[int, dict[str, Point]]:
        """For each job, by metric."""
        values: _ByRank = defaultdict(dict)
        self._add_paces(snapshot, values)
        _add_loads(snapshot, values)
        points: defaultdict[int, dict[str, Point]] = defaultdict(dict)
        for (job, name), by_rank in values.items():
            step = None if job == NO_JOB else snapshot.jobs[job - 1].step
            points[job][name] = point_of(now, step, by_rank, _NOISE.get(name, 0))
        return points

    def _add_paces(self, snapshot: Snapshot, values: _ByRank) -> None:
        for label, pace in self.paces.items():
            if pace.latest[0] > pace.step:
                pace.seconds = (pace.latest[1] - pace.time) / (pace.latest[0] - pace.step)
                values[label.job, STEP_TIME.name][label.rank] = pace.seconds
                pace.step, pace.time = pace.latest
            if label.job != NO_JOB:
                job = snapshot.jobs[label.job - 1]
                pace.was_held |= job.state == "paused"


def _add_loads(snapshot: Snapshot, values: _ByRank) -> None:
    silent = {node.node for node in snapshot.nodes if node.state == "unreachable"}
    ranks = [rank for rank in snapshot.at_work if rank.node not in silent]
    # A runtime's own processes can share a rank's number, or have none.
    sharing = Counter((rank.job, rank.rank) for rank in ranks)
    for rank in ranks:
        is_own = sharing[rank.job, rank.rank] == 1 and rank.rank != NO_RANK
        for metric in LOAD_METRICS:
            if (value := getattr(rank.load, metric.name)) is not None:
                values[rank.job, metric.name][rank.rank if is_own else rank.pid] = value
