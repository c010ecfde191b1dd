"""Puts what the ranks produce into history, and keeps the latest of it at hand."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from clustersession.controller.child_ranks import ChildRanks
from clustersession.controller.disk_full import DiskFullMonitor
from clustersession.controller.job_monitor import JobMonitor
from clustersession.controller.trends import Trends
from clustersession.history.writer import StorageError, Writer
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ProtocolError
from clustersession.model.metrics import Load
from clustersession.model.orders import NO_JOB, NO_RANK, Label
from clustersession.model.records import (
    Blob,
    Chunk,
    DebugLine,
    Output,
    Pressure,
    Progress,
    Record,
    Report,
    Reports,
    Sample,
    StackReply,
)
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.snapshot import RankView, Snapshot
from clustersession.protocol import codec
from clustersession.protocol.agent import Batch
from clustersession.protocol.requests import ReadLogs
from clustersession.scheduler.events import Event

_log = logging.getLogger(__name__)


class Recorder:
    """A full disk costs records, with a notice, and never stops the controller."""

    def __init__(
        self,
        writer: Writer,
        monitor: JobMonitor,
        on_news: Callable[[bool], None],
        on_runtime_record: Callable[[RuntimeData], None],
        post: Callable[[Event], None],
    ) -> None:
        """`on_news` is told whether an attempt has just reported its first step."""
        self._writer, self._on_news = writer, on_news
        self._on_runtime_record = on_runtime_record
        self._monitor = monitor
        self._stored = writer.cursors()
        self._received = dict(self._stored)
        self._unfinished: dict[tuple[int, str], Chunk] = {}
        self._progress: dict[tuple[int, int], Progress] = {}
        self._news: set[tuple[int, int]] = set()
        self._loads: dict[Label, Load] = {}
        self._reports: dict[Label, Report] = {}
        self._trends = Trends()
        self.child_ranks = ChildRanks()
        self._disk_full = DiskFullMonitor(writer, post)

    def received(self, agent: str) -> int:
        return self._received.get(agent, 0)

    def stored(self, agent: str) -> int:
        return self._stored.get(agent, 0)

    def add_batch(self, node: str, agent: str, batch: Batch) -> None:
        if batch.number <= self.received(agent):
            return
        self._received[agent] = batch.number
        attempts = len(self._progress)
        samples = []
        for record in batch.records:
            if isinstance(record, Sample):
                samples.append(record)
            elif isinstance(record, RuntimeData):
                self._on_runtime_record(record)
            elif isinstance(record, Pressure | StackReply):
                self._monitor.saw(node, record)
            else:
                with self.tolerating_full_disk():
                    self._add(node, record)
        with self.tolerating_full_disk():
            self._add_samples(node, samples)
        self._on_news(len(self._progress) > attempts)

    def finish_lines(self, node: str) -> None:
        """Keep what a lost node's ranks were in the middle of writing."""
        for key, chunk in list(self._unfinished.items()):
            if chunk.node == node:
                del self._unfinished[key]
                with self.tolerating_full_disk():
                    self._writer.add_lines(chunk)

    def unfinished_lines(self, query: ReadLogs) -> tuple[Chunk, ...]:
        return tuple(
            chunk
            for chunk in self._unfinished.values()
            if (query.job in (None, chunk.label.job) or (query.cells and chunk.label.job == NO_JOB))
            and (query.ranks is None or chunk.label.rank in query.ranks)
            and (query.nodes is None or chunk.node in query.nodes)
            and query.role in (None, chunk.label.role, chunk.label.role.partition("/")[0])
        )

    def take_progress(self) -> list[Progress]:
        news, self._news = sorted(self._news), set()
        return [self._progress[attempt] for attempt in news]

    def progress_of(self, job: int, attempt: int) -> Progress | None:
        return self._progress.get((job, attempt))

    def with_latest(self, rank: RankView, own_load: bool = False) -> RankView:
        report = self._reports.get(label := Label(rank.job, rank.attempt, rank.rank))
        return RankView(  # `replace` would take twice as long, for each rank of each snapshot
            *(rank.job, rank.attempt, rank.rank, rank.node, rank.pid, rank.state, rank.warm),
            role=rank.role,
            step=report.step if report else None,
            values=report.values if report else {},
            step_seconds=self._trends.step_seconds(label),
            load=rank.load if own_load else self._loads.get(label, rank.load),
            split=self._monitor.split_of(rank),
        )

    def tick(self, snapshot: Snapshot) -> None:
        self._disk_full.review(snapshot)
        for job, points in self._trends.take_points(snapshot, time.time()).items():
            with self.tolerating_full_disk():
                self._writer.add_points(job, points)

    def forget_all_but(self, attempts: set[tuple[int, int]]) -> None:
        """Keep the latest figures only for these pairs of a job and an attempt."""
        for latest in (self._loads, self._reports, self._trends.paces):
            for label in [old for old in latest if (old.job, old.attempt) not in attempts]:
                del latest[label]

    def commit(self) -> None:
        with self.tolerating_full_disk():
            self._writer.save_cursors(self._received.items() - self._stored.items())
            self._writer.commit()
        self._stored = dict(self._received)

    @contextmanager
    def tolerating_full_disk(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            self._writer.journal.give_way(error)

    def _add(self, node: str, record: Record) -> None:
        match record:
            case Output():
                self._add_output(node, record)
            case Reports():
                self._add_reports(record)
            case DebugLine(text):
                _log.debug("From %s: %s", node, text)
            case Blob():
                self._writer.add_blob(record)

    def _add_samples(self, node: str, samples: list[Sample]) -> None:
        for sample in samples:
            if sample.label.pid:
                self.child_ranks.saw(node, sample)
            else:
                self._loads[sample.label] = sample.load
        self._writer.add_samples(node, samples)

    def _add_output(self, node: str, output: Output) -> None:
        self._monitor.saw_output(output)
        key = (output.worker, output.stream)
        chunk = Chunk(0, output.time, output.label, node, output.stream, output.lines)
        self._unfinished.pop(key, None)
        if output.unfinished:
            self._unfinished[key] = replace(chunk, lines=output.unfinished + b"\n")
        if output.lines:
            self._writer.add_lines(chunk)

    def _add_reports(self, record: Reports) -> None:
        job, reports = record.label.job, []
        for line in record.lines.splitlines():
            with log_and_ignore(
                ValueError, ProtocolError
            ):  # a rank can die in the middle of a line
                reports.append(codec.decode(Report, json.loads(line)))
        if record.label.rank == NO_RANK:  # a runtime's own process does not know the attempt
            reports = [replace(report, attempt=record.label.attempt) for report in reports]
        for report in reports:
            self._keep_latest(job, report)
            self._monitor.saw_report(job, report)
        self._writer.add_reports(job, reports)

    def _keep_latest(self, job: int, report: Report) -> None:
        label, attempt = Label(job, report.attempt, report.rank), (job, report.attempt)
        self._trends.add(label, report)
        earlier, own = self._reports.get(label), report.values
        if earlier and not earlier.values.keys() <= report.values.keys():
            report = replace(report, values={**earlier.values, **report.values})
        self._reports[label] = report
        known = self._progress.get(attempt)
        if job == NO_JOB or report.step is None:
            return
        if known is None:
            known = Progress(*attempt, report.step, report.time, report.step)
        # Another rank, or a later call in the same step, can have values that this one lacks.
        if report.step >= known.step:
            first, values = (known.first_step, known.first_time), {**known.values, **own}
            self._progress[attempt] = Progress(*attempt, *first, report.step, values)
            self._news.add(attempt)
