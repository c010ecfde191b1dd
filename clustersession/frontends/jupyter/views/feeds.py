"""Each feed sends a page one kind of update about a session, at a bounded rate."""

import asyncio
import re
import time

from clustersession.client.connection import Connection
from clustersession.client.logs import LogReader
from clustersession.client.tables import Row, RowReader
from clustersession.frontends.jupyter.views import overview
from clustersession.frontends.jupyter.views.folding import LineFolder
from clustersession.frontends.jupyter.views.messages import (
    EventRow,
    Events,
    Jobs,
    LogRow,
    Logs,
    LogsSubscription,
    Nodes,
    Send,
    Summary,
)
from clustersession.model import checks
from clustersession.model.errors import BadInput
from clustersession.model.snapshot import ROUTINE
from clustersession.protocol.requests import ReadTable, Watch

_RANKS_A_SECOND = 1000  # The most rank rows that a page is sent, however fast they change.
_SHORTEST_PAUSE = 0.1
_SUMMARY_SECONDS = 30
_EVENTS = 1000
_LOG_POLL_SECONDS = 0.05
_LOG_FLOOD_SECONDS = 0.5
_LOG_TAIL = 2000
_COUNTED_LINES = 20_000  # that pass a filter
_LOG_BURST_BYTES = 150_000
_LOG_BYTES_A_SECOND = 30_000
_ROW_BYTES = 120  # besides its text
_TOOK = re.compile(r", ([\d.]+) s after ")


async def feed_overview(connection: Connection, id: str, job: int | None, send: Send) -> None:
    timeline = RowReader(connection, ReadTable("events"))
    watch, sent_nodes, sent_jobs, summarised = Watch(seconds=1), None, None, None
    while True:
        snapshot = await connection.snapshot(watch)
        chosen = overview.shown_job(snapshot, job)
        nodes = Nodes(id, overview.node_rows(snapshot, chosen))
        if nodes != sent_nodes:
            send(sent_nodes := nodes)
        if snapshot.version != watch.version:
            jobs = Jobs(id, overview.job_rows(snapshot))
            if jobs != sent_jobs:
                send(sent_jobs := jobs)
        send(overview.overview(id, snapshot, chosen, time.time()))
        if snapshot.version != watch.version:
            rows = tuple(map(_event_row, (await timeline.read())[-_EVENTS:]))
            if rows or watch.version is None:
                send(Events(id, watch.version is None, rows))
        age = time.monotonic() // _SUMMARY_SECONDS
        summary_key = (
            snapshot.state,
            chosen and (chosen.id, chosen.state),
            len(snapshot.nodes),
            age,
        )
        if summary_key != summarised:
            summarised = summary_key
            send(Summary(id, *overview.summary(snapshot, chosen)))
        if snapshot.state == "stopped":
            return
        pause = min(1.0, max(_SHORTEST_PAUSE, len(snapshot.ranks) / _RANKS_A_SECOND))
        await asyncio.sleep(pause)
        watch = Watch(snapshot.version, seconds=1 - pause)


async def feed_logs(
    connection: Connection, id: str, subscription: LogsSubscription, send: Send
) -> None:
    try:
        ranks = (
            checks.rank_list(subscription.ranks, "Ranks") if subscription.ranks.strip() else None
        )
        search = (
            re.compile(re.escape(subscription.search), re.IGNORECASE)
            if subscription.search
            else None
        )
        reader = LogReader(connection, subscription.job, ranks, subscription.node or None, search)
    except BadInput as error:
        send(Logs(id, True, (), (), str(error)))
        return
    folder, limit = LineFolder(), _LogRateLimit()
    is_filtered = ranks is not None or search is not None or bool(subscription.node)
    lines = await reader.read_last(most := _COUNTED_LINES if is_filtered else _LOG_TAIL)
    count, has_more = len(lines), len(lines) == most
    rows, unfinished, fresh = folder.add(lines[-_LOG_TAIL:]), None, True
    while True:
        bars = tuple(LineFolder().add(reader.unfinished)[:4])
        if (fitting := limit.fit(rows, quietly=fresh)) or bars != unfinished:
            send(Logs(id, fresh, fitting, bars, None, count, has_more))
        if connection.folder.has_ended and not rows:
            return
        # Nobody reads a flood line by line, and drawing it often would keep the page busy.
        await asyncio.sleep(min(_LOG_FLOOD_SECONDS, _LOG_POLL_SECONDS * max(1, len(rows) / 10)))
        lines = await reader.read_recent()
        rows, unfinished, fresh = folder.add(lines), bars, False
        count, has_more = count + len(lines), has_more or reader.skipped
        limit.skipped |= reader.skipped


class _LogRateLimit:
    """In a flood the newest rows are kept, and the gap is marked."""

    def __init__(self) -> None:
        self.skipped = False
        self._bytes, self._since, self._marked = float(_LOG_BURST_BYTES), time.monotonic(), 0.0

    def fit(self, rows: list[LogRow], quietly: bool) -> tuple[LogRow, ...]:
        now, kept = time.monotonic(), list[LogRow]()
        earned, self._since = (now - self._since) * _LOG_BYTES_A_SECOND, now
        self._bytes = min(_LOG_BURST_BYTES, self._bytes + earned)
        for row in reversed(rows):
            if self._bytes < (cost := len(row.text) + _ROW_BYTES):
                self.skipped |= not quietly
                break
            self._bytes -= cost
            kept.append(row)
        if self.skipped and kept and now - self._marked >= 1:
            self.skipped, self._marked = False, now
            text = "Lines come too fast to show them all. A filter or a search finds the rest."
            kept.append(LogRow(-kept[-1].id, kept[-1].time, "notice", "", "", 1, text))
        return tuple(reversed(kept))


def _event_row(event: Row) -> EventRow:
    took = _TOOK.search(event["message"]) if event["kind"] == "recovered" else None
    routine = event["kind"] in ROUTINE and event["kind"] != "job_failed"
    seconds = float(took[1]) if took else None
    return EventRow(event["time"], event["kind"], event["node"], event["message"], routine, seconds)
