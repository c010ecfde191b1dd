"""Feeds a page the curves of some jobs, and marks for what happened to those jobs."""

import asyncio
import itertools
import math
import operator
import re
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from clustersession.client.connection import Connection
from clustersession.client.tables import Row, RowReader
from clustersession.frontends.jupyter.views.messages import Curves, CurvesSubscription, Mark, Send
from clustersession.model.metrics import LOAD_METRICS, STEP_TIME
from clustersession.model.trends import Curve
from clustersession.protocol.requests import CurvePage, ReadCurves, ReadTable

_MOST_POINTS = 1000
_MOST_MARKS = 500
_POLL_SECONDS = 0.5
_REST_FACTOR = 5  # times a read's length, so that many curves take little of a controller
# A metric that not every rank has, such as the GPU's load, says more where it exists.
_METRICS = (STEP_TIME, *sorted(LOAD_METRICS, key=lambda metric: metric.always_shown))
_LOSSES = ("kill", "node_lost", "rank_failed", "restart", "preempted")
_ENDS = ("job_succeeded", "job_failed", "job_cancelled")
_NODE = re.compile(r"node-\d+")


async def feed_curves(
    connection: Connection, id: str, subscription: CurvesSubscription, send: Send
) -> None:
    query = ReadCurves(
        subscription.jobs,
        min(max(2, subscription.points), _MOST_POINTS),
        subscription.window,
        subscription.only,
        by_rank=subscription.only is None,
    )
    timeline, marks = RowReader(connection, ReadTable("events")), Marks(subscription.jobs)
    sent, sent_marks = CurvePage((), ()), None
    while True:
        began, has_ended = time.monotonic(), connection.folder.has_ended
        if last := subscription.last:
            # It moves in jumps, since all points are sent again when the first one changes.
            since = (await _latest_time(connection, subscription.jobs) - last) // 10 * 10
            query = replace(query, window=(since, math.inf))
        page = _completed(await connection.read(query), sent)
        marks.add(await timeline.read())
        if (page, found := marks.found) != (sent, sent_marks):
            new_marks = None if found == sent_marks else found
            send(Curves(id, _changes(page, sent), page.names, _METRICS, new_marks))
            sent, sent_marks = page, found
        if has_ended or subscription.window:
            return
        known = {f"{c.job} {c.name}": (c.level, c.settled) for c in page.curves}
        query = replace(query, known=known)
        await asyncio.sleep(max(_POLL_SECONDS, _REST_FACTOR * min(1, time.monotonic() - began)))


def _completed(page: CurvePage, before: CurvePage) -> CurvePage:
    """With the points that were not read again."""
    known = {(curve.job, curve.name): curve.points for curve in before.curves}
    whole = (
        replace(c, points=known.get((c.job, c.name), ())[: c.kept] + c.points, kept=0)
        for c in page.curves
    )
    return replace(page, curves=tuple(whole))


def _changes(page: CurvePage, before: CurvePage) -> tuple[Curve, ...]:
    """Each curve from its first point that the page lacks."""
    known = {(curve.job, curve.name): curve.points for curve in before.curves}
    changes = []
    for curve in page.curves:
        are_same = map(operator.eq, curve.points, known.get((curve.job, curve.name), ()))
        kept = sum(itertools.takewhile(bool, are_same))
        changes.append(replace(curve, points=curve.points[kept:], kept=kept))
    return tuple(changes)


async def _latest_time(connection: Connection, jobs: tuple[int, ...]) -> float:
    page: CurvePage = await connection.read(ReadCurves(jobs, 1, by_rank=False))
    return max((point.time for curve in page.curves for point in curve.points), default=0.0)


class Marks:
    """Tells from the timeline which losses hit which job. Any other new attempt is a rescale."""

    def __init__(self, jobs: Iterable[int]) -> None:
        self._notable: deque[Mark] = deque(maxlen=_MOST_MARKS)
        self._checkpoints: deque[Mark] = deque(maxlen=_MOST_MARKS)  # or they would crowd those out
        self._jobs = set(jobs)
        self._nodes: dict[int, list[str]] = {}  # of each running job; empty if too many to name
        self._hit: set[int] = set()  # since its last attempt began

    @property
    def found(self) -> tuple[Mark, ...]:
        return (*self._notable, *self._checkpoints)

    def add(self, events: Iterable[Row]) -> None:
        for event in events:
            if event["kind"] in _LOSSES:
                self._add_loss(event)
            elif event["job"] in self._jobs:
                self._add_own(event["job"], event)

    def _add_loss(self, event: Row) -> None:
        for job, nodes in self._nodes.items():
            if event["job"] == job or (not event["job"] and (not nodes or event["node"] in nodes)):
                self._hit.add(job)
                self._notable.append(Mark(job, event["time"], "kill"))

    def _add_own(self, job: int, event: Row) -> None:
        kind = event["kind"]
        if kind == "attempt":
            if job in self._nodes and job not in self._hit:
                self._notable.append(Mark(job, event["time"], "rescale"))
            self._nodes[job] = _NODE.findall(event["message"])
            self._hit.discard(job)
        elif kind in _ENDS:
            self._nodes.pop(job, None)
        elif kind == "checkpoint":
            self._checkpoints.append(Mark(job, event["time"], kind))
        elif kind in ("pause", "resume", "breakpoint"):
            self._notable.append(Mark(job, event["time"], kind))
