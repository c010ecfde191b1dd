"""Processes that a runtime starts by itself. We know of them only through their load samples."""

import time
from dataclasses import replace

from clustersession.model.records import Sample
from clustersession.model.snapshot import ENDED, RankView, Snapshot

_FRESH_SECONDS = 2.5  # such a process is sampled every second, for as long as it is at work


class ChildRanks:
    def __init__(self) -> None:
        self._seen: dict[tuple[str, int], tuple[float, RankView]] = {}

    def saw(self, node: str, sample: Sample) -> None:
        label = sample.label
        view = RankView(label.job, label.attempt, label.rank, node, label.pid, "running", False)
        view = replace(view, load=sample.load, role=label.role)
        self._seen[node, label.pid] = (time.monotonic(), view)

    def at_work(self, snapshot: Snapshot, hold: float) -> list[RankView]:
        oldest = time.monotonic() - _FRESH_SECONDS * max(1, hold)
        self._seen = {key: seen for key, seen in self._seen.items() if seen[0] > oldest}
        if not self._seen:
            return []
        nodes = {node.node for node in snapshot.nodes if node.state in ("ready", "draining")}
        ended = {job.id for job in snapshot.jobs if job.state in ENDED}
        views = (view for _, view in self._seen.values())
        return [view for view in views if view.node in nodes and view.job not in ended]
