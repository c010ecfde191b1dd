"""A live view of a session: each rank's load, the loss, the events and the logs."""

import asyncio
import json
from collections import deque

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.rule import Rule
from rich.text import Text

from clustersession.api import starting
from clustersession.client import floods
from clustersession.client.connection import Connection
from clustersession.client.logs import Line, LogReader
from clustersession.client.tables import Row, RowReader
from clustersession.diagnosis.health import job_in_focus
from clustersession.frontends.cli import render
from clustersession.frontends.cli.common import json_option, print_json, session_option
from clustersession.frontends.cli.console import PlainTextConsole
from clustersession.frontends.verbs import verb
from clustersession.model.snapshot import JobView, Snapshot
from clustersession.protocol.requests import ReadTable

REFRESH_SECONDS = 0.5
_EVENTS = 5
_MOST_LINES = 100
_FIRST_READ = 20_000  # before floods are folded


class TopScreen:
    def __init__(self, connection: Connection, console: Console) -> None:
        self._connection, self._console = connection, console
        self._timeline = RowReader(connection, ReadTable("events"))
        self._events: deque[Row] = deque(maxlen=_EVENTS)
        self._job: int | None = None
        self._logs = LogReader(connection)
        self._lines: list[Line] = []
        self._folding = floods.Folding()
        self._curves: dict[str, list[float]] = {}

    async def draw(self) -> tuple[Snapshot, RenderableType]:
        snapshot = await self._connection.snapshot()
        self._events.extend(await self._timeline.read())
        parts: list[RenderableType] = [render.headline(snapshot)]
        parts += (
            Text.assemble(f"{node.node}: ", render.state(node.state))
            for node in snapshot.nodes
            if node.state != "ready"
        )
        job = job_in_focus(snapshot)
        if job:
            await self._catch_up(job)
            parts += [
                *map(render.job_line, snapshot.running_jobs or [job]),
                "",
                render.ranks(snapshot.at_work),
                "",
                *self._charts(),
            ]
        parts += [Rule("events", align="left", style="dim"), *map(render.event, self._events)]
        parts.append(Rule("logs", align="left", style="dim"))
        used = len(self._console.render_lines(Group(*parts)))
        lines = [*self._lines, *(self._logs.unfinished if job else ())]
        for line in lines[-max(1, self._console.height - used - 1) :]:
            text = Text.assemble((render.label(line), "dim"), Text.from_ansi(line.text))
            text.no_wrap, text.overflow = True, "ellipsis"
            parts.append(text)
        return snapshot, Group(*parts)

    async def run(self) -> None:
        """Until the session stops."""
        with Live(console=self._console, screen=True, auto_refresh=False) as live:
            while True:
                snapshot, picture = await self.draw()
                live.update(picture, refresh=True)
                if snapshot.state == "stopped":
                    return
                await asyncio.sleep(REFRESH_SECONDS)

    async def _catch_up(self, job: JobView) -> None:
        if job.id == self._job:
            lines = await self._logs.read_recent()
        else:
            self._job, self._curves = job.id, {}
            self._logs = LogReader(self._connection, job.id)
            self._reports = RowReader(self._connection, ReadTable("reports", job.id, rank=0))
            self._folding, lines = floods.Folding(), await self._logs.read_last(_FIRST_READ)
        self._lines = self._folding.add(lines, _MOST_LINES)
        for row in await self._reports.read():
            for name, value in json.loads(row["reported"]).items():
                self._curves.setdefault(name, []).append(value)

    def _charts(self) -> list[Text]:
        names = sorted(self._curves, key=lambda name: name != "loss")[:3]
        width = max(10, self._console.width - 24)
        return [
            Text.assemble(
                f"{name[:10]:<10} {self._curves[name][-1]:<10.4g} ",
                (render.sparkline(self._curves[name], width), "cyan"),
            )
            for name in names
        ]


@verb(only="terminal")
@session_option
@click.option("--once", is_flag=True, help="Print it once. This is the default off a terminal.")
@json_option
async def top(name: str | None, once: bool, as_json: bool) -> None:
    """Watch each rank's load, the loss, the events and the logs. Ctrl-C leaves."""
    connection, console = (await starting.attach(name))._connection, PlainTextConsole()
    screen = TopScreen(connection, console)
    if as_json:
        print_json(await connection.snapshot())
        return
    if console.is_terminal and not once:
        await screen.run()
    console.print((await screen.draw())[1])
