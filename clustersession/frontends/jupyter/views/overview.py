"""A snapshot, as a page shows it."""

import io
import statistics
import time
from collections import defaultdict
from dataclasses import replace

from rich.console import Group
from rich.text import Text

from clustersession.diagnosis.health import job_in_focus, trouble_of
from clustersession.frontends.cli import render
from clustersession.frontends.cli.console import PlainTextConsole
from clustersession.frontends.jupyter.views.forms import in_session_words
from clustersession.frontends.jupyter.views.messages import (
    JobRow,
    JobSummary,
    NodeRow,
    Overview,
    RankRow,
)
from clustersession.model.orders import NO_JOB
from clustersession.model.snapshot import ENDED, Diagnosis, JobView, NodeView, RankView, Snapshot
from clustersession.model.words import counted, ranks_in_words

_WORST_FIRST = ("unreachable", "releasing", "draining", "requested", "booting", "ready", "spare")
_SUMMARY_ROWS = 16
_VALUES = 8
_NAMED_RANKS = 4
_SUMMARY_HTML = '<pre style="line-height:1.3">{code}</pre>'


def shown_job(snapshot: Snapshot, chosen: int | None) -> JobView | None:
    if chosen == NO_JOB:
        return None
    if chosen is not None and 0 < chosen <= len(snapshot.jobs):
        return snapshot.jobs[chosen - 1]
    running = snapshot.running_jobs
    return next((job for job in running if job.breakpoints), None) or job_in_focus(snapshot)


def overview(session: str, snapshot: Snapshot, job: JobView | None, now: float) -> Overview:
    ranks, silent = snapshot.at_work, {n.node for n in snapshot.nodes if n.state == "unreachable"}
    own = [rank for rank in ranks if rank.job in (NO_JOB, job and job.id)]
    rows = [_rank_row(r, "silent" if r.node in silent else _state_of(r, job)) for r in own]
    culprit = job.diagnosis if job and job.state == "failed" and not own else None
    if culprit and culprit.rank is not None:
        rows.append((culprit.rank, culprit.node or "", "failed", None, None, None, None, ""))
    end = min((node.ends_at for node in snapshot.nodes if node.ends_at), default=None)
    trouble = trouble_of(snapshot, job, now)
    if trouble and snapshot.problem:
        trouble = replace(trouble, sentence=in_session_words(trouble.sentence, snapshot.provider))
    return Overview(
        session,
        snapshot.provider,
        snapshot.state,
        snapshot.wanted,
        sum(rank.node not in silent for rank in ranks),
        snapshot.wanted_ranks,
        None if end is None else max(0.0, end - now),
        trouble,
        None if job is None else _job_summary(job, ranks, now),
        tuple(_job_summary(each, [], now) for each in snapshot.running_jobs),
        any(rank.job == NO_JOB for rank in snapshot.ranks),
        tuple(rows),
        snapshot.cost.in_words(now) if snapshot.cost else "",
        snapshot.services,
    )


def job_rows(snapshot: Snapshot) -> tuple[JobRow, ...]:
    """Without what changes at every step, so that the list is seldom sent."""
    return tuple(
        _job_row(job if job.state in ENDED else replace(job, step=None, values={}))
        for job in snapshot.jobs
    )


def node_rows(snapshot: Snapshot, job: JobView | None) -> tuple[NodeRow, ...]:
    troubled = job is not None and job.state in ("failed", "recovering", "waiting")
    blamed = job.why.node if job and job.why and (troubled or job.alarm) else None
    nodes = sorted(snapshot.nodes, key=lambda n: (n.node != blamed, _WORST_FIRST.index(n.state)))
    ranks: defaultdict[str, list[RankView]] = defaultdict(list)
    for rank in snapshot.at_work:
        ranks[rank.node].append(rank)
    return tuple(
        NodeRow(
            *(node.node, node.state, node.host, node.detail, _hardware(node)),
            *(node.node == blamed, node.job, _ranks_in_words(ranks[node.node])),
        )
        for node in nodes
    )


def summary(snapshot: Snapshot, job: JobView | None) -> tuple[str, str]:
    """As text and as HTML. The last line has the date, since a notebook keeps it for years."""
    parts = [render.headline(snapshot), *([render.job_line(job)] if job else [])]
    if job and job.values:
        parts.append(Text("  ".join(map(" ".join, _values(job)))))
    nodes = [render.nodes(snapshot.nodes)] if 0 < len(snapshot.nodes) <= _SUMMARY_ROWS else []
    console = PlainTextConsole(file=io.StringIO(), record=True, width=100, force_jupyter=False)
    date = Text(time.strftime("As of %Y-%m-%d %H:%M %Z."), "dim")
    console.print(Group(*parts, *nodes, date))
    html = console.export_html(clear=False, inline_styles=True, code_format=_SUMMARY_HTML)
    return console.export_text().rstrip(), html


def _job_row(job: JobView) -> JobRow:
    return JobRow(
        *(job.id, job.name, job.args, job.state, job.queue_position),
        *(job.step, _values(job), job.began, job.ended),
    )


def _values(job: JobView) -> tuple[tuple[str, str], ...]:
    """The losses first."""
    names = sorted(job.values.keys() - {"total_steps"}, key=lambda n: ("loss" not in n.lower(), n))
    return tuple((name, f"{job.values[name]:.4g}") for name in names[:_VALUES])


def _job_summary(job: JobView, ranks: list[RankView], now: float) -> JobSummary:
    paces = [rank.step_seconds for rank in ranks if rank.job == job.id and rank.step_seconds]
    total, left = job.total_steps, None
    if total and job.step is not None and paces and job.state == "running" and not _hang(job):
        left = max(0, total - job.step) * statistics.median(paces)
    cause, saved = job.why, job.checkpoint_time
    return JobSummary(
        **vars(_job_row(job)),
        attempt=job.attempt,
        elastic=job.elastic,
        pause_wanted=job.pause_wanted,
        reason=job.reason,
        nodes=job.nodes,
        breakpoints=job.breakpoints,
        total_steps=total,
        seconds_left=left,
        checkpoint_step=job.checkpoint_step,
        checkpoint_age=now - saved if saved and job.state not in ENDED else None,
        earlier=cause.summary if cause and job.state != "failed" and not job.alarm else "",
        evidence=f"{cause.evidence}\n{cause.advice}".strip() if cause else "",
    )


def _hang(job: JobView) -> Diagnosis | None:
    return job.alarm if job.alarm and job.alarm.kind == "hang" else None


def _state_of(rank: RankView, job: JobView | None) -> str:
    """A process that hangs, waits for one that does, or holds the others up still "runs"."""
    if job is None or job.alarm is None or rank.state != "running":
        return rank.state
    if hang := _hang(job):
        return "hung" if hang.rank in (None, rank.rank) else "waiting"
    return "slow" if job.alarm.kind == "straggler" and job.alarm.rank == rank.rank else rank.state


def _ranks_in_words(ranks: list[RankView]) -> str:
    if len(ranks) > _NAMED_RANKS:
        return counted(len(ranks), "rank")
    if any(rank.role for rank in ranks):
        return ", ".join(rank.role or str(rank.rank) for rank in ranks)
    return ranks_in_words([rank.rank for rank in ranks]) if ranks else ""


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
