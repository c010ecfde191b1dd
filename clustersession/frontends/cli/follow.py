"""Prints log lines and events as they come."""

import asyncio
import json
import shutil
import sys
import time
from collections.abc import Iterable

import click

from clustersession.client import debugging
from clustersession.client.connection import Connection
from clustersession.client.floods import FloodGate, folded
from clustersession.client.job import GLANCE_WHILE_WAITING, LOG_POLL_SECONDS
from clustersession.client.logs import Line, LogReader
from clustersession.client.tables import RowReader
from clustersession.client.waiting import Wait
from clustersession.frontends.cli import render
from clustersession.model.snapshot import ENDED, ROUTINE
from clustersession.model.words import printable
from clustersession.protocol.requests import ReadTable

_FOLDED_AT_ONCE = 200_000  # lines


class Printer:
    """On a terminal, an unfinished line such as a progress bar is redrawn below the others."""

    def __init__(self, as_json: bool, folds: bool = True, names_jobs: bool = False) -> None:
        self._as_json, self._names_jobs = as_json, names_jobs
        self._gate = FloodGate() if folds and not as_json else None
        self._drawn = ""

    def lines(self, lines: Iterable[Line]) -> None:
        self._print(self._gate.let_through(lines, time.monotonic()) if self._gate else lines)

    def whole(self, lines: list[Line]) -> None:
        """There will be no more, so each flood is folded to one line."""
        self._print(folded(lines) if self._gate else lines)

    def _label(self, line: Line) -> str:
        return render.label(line, with_job=self._names_jobs)

    def _print(self, lines: Iterable[Line]) -> None:
        texts = [
            json.dumps(line._asdict()) if self._as_json else self._label(line) + line.text
            for line in lines
        ]
        if texts:
            self.draw([])
            click.echo("\n".join(texts))

    def notice(self, message: str) -> None:
        self.draw([])
        click.secho(printable(message), err=True, dim=True)

    def draw(self, unfinished: list[Line], ranks: int = 0) -> None:
        line = min(unfinished, key=lambda each: each.rank, default=None)
        text = "" if line is None else self._label(line) + click.unstyle(line.text)
        if text != self._drawn and not self._as_json and sys.stdout.isatty():
            self._drawn = text
            click.echo(f"\r\x1b[K{text[: shutil.get_terminal_size().columns - 1]}", nl=False)

    def close(self) -> None:
        self._print(self._gate.sum_up() if self._gate else ())
        self.draw([])


async def print_logs(logs: LogReader, tail: int | None, printer: Printer) -> None:
    """Each flood is folded to one line. With too many lines to hold, it prints as `follow` does."""
    lines = await (logs.read_page() if tail is None else logs.read_all(tail))
    while logs.behind and len(lines) < _FOLDED_AT_ONCE:
        lines += await logs.read_page()
    if logs.behind:
        printer.lines(lines)
        await print_so_far(logs, printer)
    else:
        lines += logs.unfinished if tail is None else ()
        printer.whole(lines)


async def print_so_far(logs: LogReader, printer: Printer) -> None:
    printer.lines(await logs.read_page())
    while logs.behind:
        printer.lines(await logs.read_page())
    printer.lines(logs.unfinished)
    printer.close()


async def follow(
    connection: Connection,
    job: int | None,
    logs: LogReader,
    printer: Printer,
    events: bool = False,
    until_idle: bool = False,
    prompts: bool = False,
) -> None:
    """Prints until the job has ended. Without one, until the session has, or is idle.

    With `prompts`, a rank that stops at a breakpoint gets a prompt, until the user leaves one.
    """
    timeline = RowReader(connection, ReadTable("events"))
    begun, reason, wait = False, "", Wait("more output", None)
    try:
        while True:
            snapshot = await wait.despite_outages(lambda: connection.snapshot(GLANCE_WHILE_WAITING))
            view = snapshot.jobs[job - 1] if job else None
            printer.lines(await wait.despite_outages(logs.read_page))
            while logs.behind:
                printer.lines(await wait.despite_outages(logs.read_page))
            for event in await wait.despite_outages(timeline.read) if events else ():
                begun |= event["job"] == job
                if begun and event["kind"] not in ROUTINE and event["job"] in (job, None):
                    printer.notice(event["message"])
            if events and view and view.reason not in ("", reason) and not view.breakpoints:
                printer.notice(f"Job {job} is {view.state}. {view.reason}")
            reason = view.reason if view else ""
            is_idle = all(each.state in ENDED for each in ([view] if view else snapshot.jobs))
            if is_idle if view or until_idle else snapshot.state == "stopped":
                return
            if prompts and view and (ready := [stop for stop in view.breakpoints if stop.prompt]):
                printer.draw([])
                prompts = await debugging.converse(connection, view.id, ready[0])
            printer.draw(logs.unfinished, sum(rank.job == job for rank in snapshot.ranks))
            await asyncio.sleep(LOG_POLL_SECONDS)
    finally:
        printer.close()
