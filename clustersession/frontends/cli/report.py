"""One HTML file about a job, with no script, no outside link and no secret."""

import asyncio
import html
import os
import platform
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata

from rich.text import Text

from clustersession.client import floods
from clustersession.client.connection import Connection
from clustersession.client.logs import LogReader
from clustersession.client.tables import Row, RowReader
from clustersession.diagnosis.secrets import Redactor
from clustersession.frontends.cli import render
from clustersession.model import registry
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.model.metrics import LOAD_METRICS, STEP_TIME
from clustersession.model.orders import NO_JOB
from clustersession.model.snapshot import JobView, Snapshot
from clustersession.model.specs import JobSpec
from clustersession.model.trends import REPORTED, Curve
from clustersession.protocol.requests import Doctor, ReadCurves, ReadJobSpecs, ReadTable

_EVENTS, _POINTS = 500, 400
_READ_LINES, _TAIL_LINES, _TAILS = 5000, 40, 16
_LINE = 2000
_DOCTOR_SECONDS = 30.0
_UNITS = {"percent": ", %", "bytes": ", bytes", "seconds": ", s", "count": ""}
_TITLES = {each.name: each.title + _UNITS[each.unit] for each in (*LOAD_METRICS, STEP_TIME)}
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888", "#7a5195")
_MARKED = ("kill", "node_lost", "rank_failed", "job_failed", "hang", "preempted")
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
pre { padding: .6rem; background: #8881; font-size: 13px; white-space: pre-wrap }
td { padding: .1rem 1.2rem .1rem 0; vertical-align: top }
td:first-child { white-space: nowrap; opacity: .7 }
figure { display: inline-block; margin: 0 1rem 1rem 0 }
svg { width: 29rem; max-width: 100%; font-size: 10px; fill: currentColor }
.verdict { padding: .6rem 1rem; border-left: 4px solid #d55e00; background: #d55e0014 }
"""


class HtmlReport:
    def __init__(self, connection: Connection, snapshot: Snapshot, job: JobView | None) -> None:
        self._connection, self._snapshot, self._job = connection, snapshot, job
        self._redact = Redactor({}, os.environ)

    async def write(self) -> str:
        connection, job = self._connection, self._job
        specs: dict[int, JobSpec] = (await connection.read(ReadJobSpecs())).specs
        given = [connection.spec.env, *(spec.program.env for spec in specs.values())]
        named = {f"{n} {i}": v for i, env in enumerate(given) for n, v in env.items()}
        self._redact = Redactor(named, os.environ)
        events = await RowReader(connection, ReadTable("events")).read()
        nodes = [vars(node) for node in self._snapshot.nodes]
        if job:
            events = [event for event in events if _is_about(job, event)]
            nodes = await RowReader(connection, ReadTable("job_nodes", job.id)).read()
        charted = ReadCurves((job.id if job else NO_JOB,), _POINTS)
        curves = (await connection.read(charted)).curves
        marks = [event["time"] for event in events if event["kind"] in _MARKED]
        rows = ((_clock(event["time"]), event["message"]) for event in events[-_EVENTS:])
        title = self._text(f"Session {self._snapshot.name}" + (f", job {job.id}" if job else ""))
        parts = [
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>',
            f"<style>{_STYLE}</style><h1>{title}</h1>",
            self._table(self._facts(specs, nodes)),
            *("<h2>Diagnosis</h2>", *self._diagnosis()),
            *("<h2>Charts</h2>", *self._charts(curves, marks)),
            *("<h2>Timeline</h2>", self._table(rows)),
            *(
                "<h2>Versions</h2>",
                self._table(await self._versions({node["node"] for node in nodes})),
            ),
            *("<h2>The logs' last lines</h2>", *await self._tails()),
        ]
        return "\n".join([*parts, "</html>\n"])

    def _text(self, text: object) -> str:
        return html.escape(self._redact(str(text)))

    def _table(self, rows: Iterable[Sequence[object]]) -> str:
        cells = ("".join(f"<td>{self._text(cell)}</td>" for cell in row) for row in rows)
        return "<table>{}</table>".format("\n".join(f"<tr>{row}</tr>" for row in cells))

    def _facts(self, specs: dict[int, JobSpec], nodes: list[Row]) -> Iterator[tuple[str, object]]:
        yield "Written", _clock(time.time())
        yield "Session", render.headline(self._snapshot).plain
        if self._job:
            spec = specs[self._job.id]
            yield "Name", self._job.name
            yield "Job", f"{self._job.state}, in attempt {self._job.attempt}, on {spec.runtime}"
            yield "Program", " ".join([spec.program.target, *spec.program.args])
        states = {node.node: node.state for node in self._snapshot.nodes}
        for node in nodes:
            where = "on {host}; CPUs: {cpus}, GPUs: {gpus}; ".format(**node) if node["host"] else ""
            yield node["node"], f"{where}now {states.get(node['node'], 'released')}"

    def _diagnosis(self) -> Iterator[str]:
        found = self._job.why if self._job else None
        if found is None:
            yield f"<p>{self._text(self._snapshot.problem or 'Nothing is known to be wrong.')}</p>"
            return
        yield f'<p class="verdict"><strong>{self._text(found.summary)}</strong><br>'
        yield f"{self._text(found.advice)}<br><small>Kind: {self._text(found.kind)}</small></p>"
        yield f"<pre>{self._text(found.evidence)}</pre>" if found.evidence else ""

    def _charts(self, curves: Sequence[Curve], marks: list[float]) -> Iterator[str]:
        drawn = [curve for curve in curves if any(point.spread for point in curve.points)]
        for curve in drawn:
            title = self._text(_TITLES.get(curve.name, curve.name.removeprefix(REPORTED)))
            yield f"<figure><figcaption>{title}</figcaption>{_chart(curve, marks)}</figure>"
        legend = "Dashes mark failures, grey bars the extremes, and dots a NaN or infinity."
        yield f"<p>{legend if drawn else 'Nothing ran for a whole second.'}</p>"

    async def _versions(self, own_nodes: set[str]) -> list[tuple[str, str]]:
        own = [f"Python {platform.python_version()} on {sys.platform}"]
        for package in _packages():
            with log_and_ignore(metadata.PackageNotFoundError):
                own.append(f"{package} {metadata.version(package)}")
        nodes: dict[str, list[str]] = {}
        client = ("The client", ", ".join(own))
        try:
            checkup = await asyncio.wait_for(self._connection.read(Doctor()), _DOCTOR_SECONDS)
        except (ClusterError, asyncio.TimeoutError) as error:
            return [client, ("The nodes", f"Unknown. {str(error) or 'They did not answer.'}")]
        for report in checkup.reports:
            if report.node in own_nodes and (seen := report.environment):
                facts = {"Python": seen.python, **seen.packages}
                text = ", ".join(f"{name} {version}" for name, version in facts.items())
                nodes.setdefault(text, []).append(report.node)
        return [client, *((", ".join(names), text) for text, names in nodes.items())]

    async def _tails(self) -> list[str]:
        job, found = self._job.id if self._job else None, self._job.why if self._job else None
        lines = await LogReader(self._connection, job).read_all(_READ_LINES)
        if found and found.rank is not None:  # A flood from others may have hidden its lines.
            own = await LogReader(self._connection, job, rank=found.rank).read_all(_READ_LINES)
            lines = own + [line for line in lines if line.rank != found.rank]
        by_author: dict[str, list[str]] = {}
        for line in floods.folded(lines):
            by_author.setdefault(render.label(line), []).append(self._cut(line.text))
        return [
            f"<h3>{self._text(label)}</h3><pre>{self._tail(texts)}</pre>"
            for label, texts in list(by_author.items())[:_TAILS]
        ]

    def _cut(self, line: str) -> str:
        """Secrets are hidden first, since half of one would not be recognised."""
        return line if len(line) <= _LINE else self._redact(line[: 2 * _LINE])[:_LINE]

    def _tail(self, texts: list[str]) -> str:
        """Hidden before it is cut, since a key can span lines."""
        whole = self._text(Text.from_ansi("\n".join(texts[-20 * _TAIL_LINES :])).plain)
        return "\n".join(whole.splitlines()[-_TAIL_LINES:])


def _is_about(job: JobView, event: Row) -> bool:
    """Its own events, and the session's until it ended."""
    return event["job"] == job.id or (
        event["job"] is None and (job.ended is None or event["time"] <= job.ended)
    )


def _packages() -> list[str]:
    """Those whose versions on the client matter."""
    runtimes = map(registry.find_runtime, registry.names("runtimes"))
    return ["clustersession", "torch", *(name for each in runtimes for name in each.libraries)]


def _chart(whole: Curve, marks: list[float]) -> str:
    points = sorted(whole.points, key=lambda point: point.time)
    curves: dict[str, list[tuple[float, float]]] = {}
    for point in points:
        if spread := point.spread:
            few = len(spread.ranks) >= spread.count
            for who, value in spread.ranks.items() if few else [("median", spread.median)]:
                curves.setdefault(str(who), []).append((point.time, value))
    bars = [(p.time, p.least, p.most) for p in points if p.least is not None and p.most is not None]
    low, high = min(0, *(bar[1] for bar in bars)), max(bar[2] for bar in bars)
    start, end = points[0].time, points[-1].time

    def x(when: float) -> float:
        return round(50 + 400 * (when - start) / (end - start or 1), 1)

    def y(value: float) -> float:
        return round(125 - 105 * (value - low) / (high - low or 1), 1)

    parts = [
        '<path d="M50 20V125H450" fill="none" stroke="#888"/>',
        f'<text x="45" y="24" text-anchor="end">{high:.3g}</text>',
        f'<text x="45" y="128" text-anchor="end">{low:.3g}</text>',
        f'<text x="50" y="138">{_clock(start)}</text>',
        f'<text x="450" y="138" text-anchor="end">{_clock(end)}</text>',
    ]
    parts += (
        f'<path d="M{x(mark)} 20V125" stroke="#d55e00" stroke-dasharray="3"/>'
        for mark in marks
        if start <= mark <= end
    )
    extremes = "".join(f"M{x(when)} {y(least)}V{y(most)}" for when, least, most in bars)
    parts.append(f'<path d="{extremes}" stroke="#8888"/>')
    parts += (f'<circle cx="{x(p.time)}" cy="20" r="2"/>' for p in points if p.not_finite)
    for place, (colour, (who, curve)) in enumerate(zip(_COLOURS, curves.items(), strict=False)):
        corners = " ".join(f"{x(when)},{y(value)}" for when, value in [curve[0], *curve])
        parts += (
            f'<polyline points="{corners}" fill="none" stroke="{colour}" stroke-linecap="round"/>',
            f'<text x="{50 + 50 * place}" y="11" fill="{colour}">[{who}]</text>',
        )
    return f'<svg viewBox="0 0 455 142" role="img">{"".join(parts)}</svg>'


def _clock(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(when))
