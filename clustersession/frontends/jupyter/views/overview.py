"""A snapshot, as a page shows it."""

import io
import statistics

from rich.console import Group
from rich.text import Text

from clustersession.diagnosis.health import trouble_of
from clustersession.frontends.cli import render
from clustersession.frontends.cli.console import PlainTextConsole
from clustersession.frontends.jupyter.views.messages import JobSummary, NodeRow, Overview, RankRow
from clustersession.model.snapshot import ENDED, JobView, NodeView, RankView, Snapshot
from clustersession.model.words import counted

_WORST_FIRST = ("unreachable", "releasing", "draining", "requested", "booting", "ready")
_SUMMARY_ROWS = 16
_SUMMARY_HTML = '<pre style="line-height:1.3">{code}</pre>'


def overview(session: str, snapshot: Snapshot, job: JobView | None, now: float) -> Overview:
    ranks, silent = snapshot.at_work, {n.node for n in snapshot.nodes if n.state == "unreachable"}
    running = next((view for view in snapshot.jobs if view.state not in ENDED), None)
    own = [] if running and running is not job else ranks
    rows = [_rank_row(rank, "silent" if rank.node in silent else rank.state) for rank in own]
    culprit = job.diagnosis if job and job.state == "failed" and not own else None
    if culprit and culprit.rank is not None:
        rows.append((culprit.rank, culprit.node or "", "failed", None, None, None, None, ""))
    end = min((node.ends_at for node in snapshot.nodes if node.ends_at), default=None)
    return Overview(
        session,
        snapshot.provider,
        snapshot.state,
        snapshot.wanted,
        sum(rank.node not in silent for rank in ranks),
        snapshot.wanted_ranks,
        None if end is None else max(0.0, end - now),
        trouble_of(snapshot, job, now),
        None if job is None else _job_summary(job, [r for r in ranks if r.job == job.id], now),
        None if running is None else _job_summary(running, [], now),
        tuple(rows),
        snapshot.cost.in_words(now) if snapshot.cost else "",
        snapshot.services,
    )


def node_rows(snapshot: Snapshot, job: JobView | None) -> tuple[NodeRow, ...]:
    troubled = job is not None and job.state in ("failed", "recovering", "waiting")
    blamed = job.why.node if job and job.why and (troubled or job.alarm) else None
    nodes = sorted(snapshot.nodes, key=lambda n: (n.node != blamed, _WORST_FIRST.index(n.state)))
    return tuple(
        NodeRow(node.node, node.state, node.host, node.detail, _hardware(node), node.node == blamed)
        for node in nodes
    )


def summary(snapshot: Snapshot, job: JobView | None) -> tuple[str, str]:
    """As text and as HTML."""
    parts = [render.headline(snapshot), *([render.job_line(job)] if job else [])]
    if job and job.values:
        parts.append(Text("  ".join(f"{name} {value:.4g}" for name, value in job.values.items())))
    nodes = [render.nodes(snapshot.nodes)] if 0 < len(snapshot.nodes) <= _SUMMARY_ROWS else []
    console = PlainTextConsole(file=io.StringIO(), record=True, width=100, force_jupyter=False)
    console.print(Group(*parts, *nodes))
    html = console.export_html(clear=False, inline_styles=True, code_format=_SUMMARY_HTML)
    return console.export_text().rstrip(), html


def _job_summary(job: JobView, ranks: list[RankView], now: float) -> JobSummary:
    paces = [rank.step_seconds for rank in ranks if rank.step_seconds]
    total, left = job.total_steps, None
    if total and job.step is not None and paces and job.state == "running":
        left = max(0, total - job.step) * statistics.median(paces)
    cause = job.why
    return JobSummary(
        job.id,
        job.name,
        job.state,
        job.attempt,
        job.elastic,
        job.pause_wanted,
        job.reason,
        job.step,
        total,
        left,
        job.checkpoint_step,
        now - job.checkpoint_time if job.checkpoint_time and job.state not in ENDED else None,
        cause.summary if cause and job.state != "failed" and not job.alarm else "",
        f"{cause.evidence}\n{cause.advice}".strip() if cause else "",
    )


def _rank_row(rank: RankView, state: str) -> RankRow:
    load, pace = rank.load, rank.step_seconds
    cpu, gpu = _whole(load.cpu_percent), _whole(load.gpu_percent)
    milliseconds = None if pace is None else round(1000 * pace, 1)
    return (
        rank.rank,
        rank.node,
        state,
        cpu,
        gpu,
        _whole(load.rss_bytes, 1e6),
        milliseconds,
        rank.role,
    )


def _whole(value: float | None, unit: float = 1) -> int | None:
    return None if value is None else round(value / unit)


def _hardware(node: NodeView) -> str:
    parts = ((node.gpus, "GPU"), (node.cpus, "CPU"))
    return ", ".join(counted(number, noun) for number, noun in parts if number)
