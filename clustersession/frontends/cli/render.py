"""Snapshots as terminal text. Whatever a rank or a user wrote is text, never markup."""

import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from clustersession.client.logs import Line
from clustersession.model.checkup import NodeReport
from clustersession.model.metrics import LOAD_METRICS, Load, Metric
from clustersession.model.sizes import size_in_words
from clustersession.model.snapshot import ENDED, JobView, NodeView, RankView, ServiceView, Snapshot
from clustersession.model.words import counted, length_in_words

_COLOURS = {
    **dict.fromkeys(("ready", "running", "succeeded", "recovered"), "green"),
    **dict.fromkeys(("failed", "unreachable", "kill", "node_lost", "node_failed"), "red"),
    **dict.fromkeys(("job_failed", "rank_failed", "join_failed", "hang"), "red"),
    **dict.fromkeys(("stopped", "cancelled", "idle"), "dim"),
}
_JOBS_SHOWN = 5
_BARS = "▁▂▃▄▅▆▇█"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(*headings, box=None, pad_edge=False, header_style="dim")
    for row in rows:
        grid.add_row(
            *(c if isinstance(c, Text) else Text("-" if c is None else str(c)) for c in row)
        )
    return grid


def state(word: str) -> Text:
    return Text(word, _COLOURS.get(word, "yellow"))


def status(snapshot: Snapshot) -> RenderableType:
    parts: list[RenderableType] = [headline(snapshot)]
    if snapshot.nodes:
        parts += ["", nodes(snapshot.nodes)]
    for each in snapshot.services:
        parts += ["", service(each)]
    if snapshot.jobs:
        parts += ["", *_job_lines(snapshot)]
    if snapshot.ranks:
        parts += ["", ranks(snapshot.at_work)]
    return Group(*parts)


def nodes(views: Sequence[NodeView]) -> Table:
    headings = ["node", "state", "host", "CPUs", "GPUs", "pid"]
    rows: list[list[object]] = [
        [n.node, state(n.state), n.host, n.cpus, n.gpus, n.pid] for n in views
    ]
    if len({view.job for view in views}) > 1:
        headings.append("job")
        for row, view in zip(rows, views, strict=True):
            row.append(view.job)
    if any(view.ends_at for view in views):
        headings.append("time left")
        for row, view in zip(rows, views, strict=True):
            row.append(view.ends_at and length_in_words(view.ends_at - time.time()))
    return table([*headings, ""], ([*row, n.detail] for row, n in zip(rows, views, strict=True)))


def checkup(reports: Sequence[NodeReport]) -> RenderableType:
    """A row for each fact, with the nodes that agree on it together."""
    by_fact: dict[str, dict[str, list[str]]] = {}
    for report in (report for report in reports if report.address):
        for fact, value in _facts(report).items():
            by_fact.setdefault(fact, {}).setdefault(value, []).append(report.node)
    rows = (
        (
            fact if place == 0 else "",
            value,
            "all" if len(names) == len(reports) else ", ".join(names),
        )
        for fact, values in by_fact.items()
        for place, (value, names) in enumerate(values.items())
    )
    problems = [Text(problem, "red") for report in reports for problem in report.problems]
    verdict = problems or [Text(f"No problem on {counted(len(reports), 'node')}.", "green")]
    return Group(table(("", "", "nodes"), rows), "", *verdict)


def headline(snapshot: Snapshot) -> Text:
    ready = sum(node.state == "ready" for node in snapshot.nodes)
    text = Text.assemble(
        (snapshot.name, "bold"), f" ({snapshot.provider}): ", state(snapshot.state)
    )
    if snapshot.state != "stopped":
        text.append(f", {ready} of {counted(snapshot.wanted, 'node')} ready")
    if snapshot.cost:
        text.append(f"; {snapshot.cost.in_words(time.time())}")
    for message in snapshot.left_behind:
        text.append(f"\n{message}", "yellow")
    return text.append(f"\n{snapshot.problem}", "red") if snapshot.problem else text


def service(view: ServiceView) -> Text:
    text = Text.assemble(f"{view.title}: ", state(view.state))
    text.append(f" on {view.size}" if view.size else "")
    text.append(f". {view.reason}" if view.reason else "")
    lines = (", ".join(view.usage), view.dashboard and f"Dashboard: {view.dashboard}")
    text.append("".join(f"\n{line}" for line in lines if line))
    return text.append(f"\n{view.warning}", "yellow") if view.warning else text


def job_line(job: JobView) -> Text:
    text = Text.assemble(f"job {job.id} ({job.name}): ", state(job.state))
    text.append(f", attempt {job.attempt}" if job.attempt else "")
    text.append("" if job.step is None else f", step {job.step}")
    if job.state == "failed" and job.diagnosis:
        return text.append(f". {job.diagnosis.summary}")
    if job.alarm:
        return text.append(f". {job.alarm.summary}", "yellow")
    return text.append(f". {job.reason}" if job.reason else "")


def jobs(views: Sequence[JobView]) -> Table:
    rows = (
        (
            job.id,
            job.name,
            state(job.state),
            ", ".join(job.nodes) if len(job.nodes) <= 2 else counted(len(job.nodes), "node"),
            job.step,
            job.args,
            job.why.summary
            if job.state == "failed" and job.why
            else job.reason or _values(job.values),
        )
        for job in views
    )
    return table(("job", "name", "state", "nodes", "step", "arguments", ""), rows)


def ranks(views: Sequence[RankView]) -> Table:
    shown = [
        metric
        for metric in LOAD_METRICS
        if metric.always_shown or any(getattr(view.load, metric.name) is not None for view in views)
    ]
    # Headings are in lower case, except for acronyms.
    titles = (m.title.lower() if m.title[1:].islower() else m.title for m in shown)
    headings = ("rank", "node", "state", "step", *titles, "")
    if len({view.job for view in views}) > 1:
        return table(("job", *headings), ([view.job, *_rank_row(view, shown)] for view in views))
    return table(headings, (_rank_row(view, shown) for view in views))


def event(row: dict[str, Any], since: float | None = None) -> Text:
    clock = time.strftime("%H:%M:%S", time.localtime(row["time"]))
    when = clock if since is None else f"{row['time'] - since:6.2f} s"
    return Text.assemble((f"{when}  ", "dim"), (row["message"], _COLOURS.get(row["kind"], "")))


def label(line: Line, with_job: bool = False) -> str:
    job = f"job {line.job}: " if with_job and line.job else ""
    return f"[{job}{line.author} {line.node}] "


def sparkline(values: Sequence[float], width: int) -> str:
    """All the values in at most `width` bars; on a log scale where they are all positive."""
    finite = [value for value in values if math.isfinite(value)]
    if not finite:
        return ""
    size = math.ceil(len(finite) / width)
    groups = [finite[first : first + size] for first in range(0, len(finite), size)]
    means = [sum(group) / len(group) for group in groups]
    heights = list(map(math.log, means)) if min(means) > 0 else means
    low, span = min(heights), (max(heights) - min(heights)) or 1
    return "".join(_BARS[round((height - low) / span * (len(_BARS) - 1))] for height in heights)


def _job_lines(snapshot: Snapshot) -> list[Text]:
    """All that run, the head of the queue, and the latest that have ended."""
    running, queue = snapshot.running_jobs, [job for job in snapshot.jobs if job.queue_position]
    ended = [job for job in snapshot.jobs if job.state in ENDED]
    room = max(2, _JOBS_SHOWN - len(running) - len(queue))
    shown = sorted([*ended[-room:], *running, *queue[:_JOBS_SHOWN]], key=lambda job: job.id)
    more = [Text(f"and {len(queue) - _JOBS_SHOWN} more in the queue", "dim")]
    return [*map(job_line, shown), *(more if len(queue) > _JOBS_SHOWN else ())]


def _values(values: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in values.items())


def _facts(report: NodeReport) -> dict[str, str]:
    facts = {
        "host": f"{report.host}, {report.address} on {report.interface}",
        "CPUs": str(report.cpus),
        "GPUs": str(report.gpus),
        "cannot reach": ", ".join(report.unreachable) or "-",
    }
    if seen := report.environment:
        locked = seen.locked_memory
        facts |= {
            "Python": f"{seen.python} ({seen.interpreter})",
            **seen.packages,
            "shared memory": size_in_words(seen.shared_memory),
            "open files": str(seen.open_files or "unlimited"),
            "locked memory": "unlimited" if locked is None else size_in_words(locked),
            "clock": f"{round(seen.clock):+} s",
        }
    return facts


def _rank_row(view: RankView, metrics: Sequence[Metric]) -> list[object]:
    return [
        view.role or view.rank,
        view.node,
        state(view.state),
        view.step,
        *(_reading(metric, view.load) for metric in metrics),
        Text(_values(view.values), no_wrap=True, overflow="ellipsis"),
    ]


def _reading(metric: Metric, load: Load) -> Text | str | None:
    value = getattr(load, metric.name)
    if metric.unit == "percent":
        return _meter(value)
    if value is None:
        return None
    if metric.unit == "bytes":
        text = f"{value / 1e9:.1f} GB" if value >= 1e9 else f"{value / 1e6:.0f} MB"
    else:
        text = f"{value:.3g} s" if metric.unit == "seconds" else f"{value:g}"
    is_shared = metric.scope and getattr(load, metric.scope) == "device"
    return f"{text} (device)" if is_shared else text


def _meter(percent: float | None) -> Text:
    filled = min(10, round((percent or 0) / 10))
    figure = "    -" if percent is None else f"{percent:4.0f}%"
    return Text.assemble(("━" * filled, "cyan"), ("─" * (10 - filled), "dim"), figure)
