"""Snapshots as terminal text. Whatever a rank or a user wrote is text, never markup."""

import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from clustersession.client.logs import Line
from clustersession.model.snapshot import JobView, RankView, Snapshot
from clustersession.model.words import counted

_COLOURS = {
    **dict.fromkeys(("ready", "running", "succeeded", "recovered"), "green"),
    **dict.fromkeys(("failed", "unreachable", "kill", "node_lost", "node_failed"), "red"),
    **dict.fromkeys(("job_failed", "rank_failed", "join_failed"), "red"),
    **dict.fromkeys(("stopped", "cancelled"), "dim"),
}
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
        rows = ((n.node, state(n.state), n.host, n.cpus, n.gpus, n.pid) for n in snapshot.nodes)
        parts += ["", table(("node", "state", "host", "CPUs", "GPUs", "pid"), rows)]
    if snapshot.jobs:
        parts += ["", *map(job_line, snapshot.jobs[-5:])]
    if snapshot.ranks:
        parts += ["", ranks(snapshot.ranks)]
    return Group(*parts)


def headline(snapshot: Snapshot) -> Text:
    ready = sum(node.state == "ready" for node in snapshot.nodes)
    text = Text.assemble(
        (snapshot.name, "bold"), f" ({snapshot.provider}): ", state(snapshot.state)
    )
    if snapshot.state != "stopped":
        text.append(f", {ready} of {counted(snapshot.wanted, 'node')} ready")
    return text.append(f"\n{snapshot.problem}", "red") if snapshot.problem else text


def job_line(job: JobView) -> Text:
    text = Text.assemble(f"job {job.id} ({job.name}): ", state(job.state))
    text.append(f", attempt {job.attempt}" if job.attempt else "")
    text.append("" if job.step is None else f", step {job.step}")
    if job.state == "failed" and job.diagnosis:
        return text.append(f". {job.diagnosis.summary}")
    return text.append(f". {job.reason}" if job.reason else "")


def ranks(views: Sequence[RankView]) -> Table:
    gpus = any(view.load.gpu_memory_scope for view in views)
    headings = ("rank", "node", "state", "step", "CPU", "memory", *["GPU", "GPU memory"] * gpus, "")
    return table(headings, (_rank_row(view, gpus) for view in views))


def event(row: dict[str, Any], since: float | None = None) -> Text:
    clock = time.strftime("%H:%M:%S", time.localtime(row["time"]))
    when = clock if since is None else f"{row['time'] - since:6.2f} s"
    return Text.assemble((f"{when}  ", "dim"), (row["message"], _COLOURS.get(row["kind"], "")))


def label(line: Line) -> str:
    return f"[{line.rank} {line.node}] "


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


def _rank_row(view: RankView, gpus: bool) -> list[object]:
    load = view.load
    row = [view.rank, view.node, state(view.state), view.step, _meter(load.cpu_percent)]
    row.append(_bytes(load.rss_bytes))
    if gpus:
        whole = " (device)" if load.gpu_memory_scope == "device" else ""
        row += [_meter(load.gpu_percent), _bytes(load.gpu_memory_bytes) + whole]
    values = "  ".join(f"{name} {value:.4g}" for name, value in view.values.items())
    return [*row, Text(values, no_wrap=True, overflow="ellipsis")]


def _meter(percent: float | None) -> Text:
    filled = min(10, round((percent or 0) / 10))
    figure = "    -" if percent is None else f"{percent:4.0f}%"
    return Text.assemble(("━" * filled, "cyan"), ("─" * (10 - filled), "dim"), figure)


def _bytes(size: int | None) -> str:
    if size is None:
        return "-"
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
