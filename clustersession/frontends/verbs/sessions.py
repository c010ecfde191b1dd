"""Verbs about sessions and their nodes."""

import asyncio
from typing import Any

import click
from rich.text import Text

from clustersession.api import starting
from clustersession.api.session import AsyncSession
from clustersession.client import prompts
from clustersession.client.tables import RowReader
from clustersession.frontends.cli import render
from clustersession.frontends.cli.common import (
    json_option,
    session_option,
    show,
    timeout_option,
    wait_option,
)
from clustersession.frontends.verbs import verb
from clustersession.model.errors import ClusterError
from clustersession.model.snapshot import Snapshot
from clustersession.protocol.requests import ReadTable

_SNAPSHOT_SECONDS = 5.0


@verb()
@json_option
async def ls(as_json: bool) -> None:
    """List the sessions."""
    prompts.asker.set(_ask_nobody)
    snapshots = await asyncio.gather(*map(_snapshot_or_problem, await starting.sessions()))
    rows = (
        (
            s.name,
            render.state(s.state),
            s.provider,
            len(s.nodes),
            *map(render.job_line, s.jobs[-1:]),
        )
        for s in snapshots
    )
    headings = ("session", "state", "provider", "nodes", "latest job")
    show(snapshots, render.table(headings, rows), as_json)


@verb()
@session_option
@json_option
async def status(name: str | None, as_json: bool) -> None:
    """Show a session's nodes, jobs and ranks."""
    await show_status(await starting.attach(name), as_json)


@verb()
@session_option
@json_option
async def events(name: str | None, as_json: bool) -> None:
    """Show a session's timeline."""
    session = await starting.attach(name)
    rows = await RowReader(session._connection, ReadTable("events")).read()
    show(rows, Text("\n").join(map(render.event, rows)), as_json)


@verb()
@click.argument("node")
@click.option("--replace", is_flag=True, help="Ask for another node in its place.")
@session_option
@wait_option
@timeout_option
@json_option
async def kill(name: str | None, as_json: bool, **options: Any) -> None:
    """End a node now, and release it."""
    session = await starting.attach(name, timeout=options["timeout"])
    await session.kill(**options)
    await _show_headline(session, as_json)


@verb()
@click.argument("node")
@session_option
@wait_option
@timeout_option
@json_option
async def restart(name: str | None, as_json: bool, **options: Any) -> None:
    """Give a node new processes on the same allocation."""
    session = await starting.attach(name, timeout=options["timeout"])
    await session.restart(**options)
    await _show_headline(session, as_json)


@verb()
@click.argument("n", type=int)
@session_option
@wait_option
@timeout_option
@json_option
async def scale(name: str | None, as_json: bool, **options: Any) -> None:
    """Change the number of nodes to N."""
    session = await starting.attach(name, timeout=options["timeout"])
    await session.scale(**options)
    await _show_headline(session, as_json)


@verb()
@click.argument("named", metavar="[NAME]", required=False)
@session_option
@wait_option
@timeout_option
@json_option
async def down(named: str | None, name: str | None, as_json: bool, **options: Any) -> None:
    """Stop a session and release its nodes. Its history stays."""
    session = await starting.attach(named or name, timeout=options["timeout"])
    await session.stop(**options)
    await _show_headline(session, as_json)


@verb()
@click.argument("named", metavar="[NAME]", required=False)
@session_option
@json_option
async def takeover(named: str | None, name: str | None, as_json: bool) -> None:
    """Move a session's controller here, from another host that shares this home."""
    await _show_headline(await starting.attach(named or name, takeover=True), as_json)


async def _ask_nobody(prompt: str) -> None:
    return None


async def _snapshot_or_problem(session: AsyncSession) -> Snapshot:
    """A session that does not answer must not hide the others."""
    try:
        async with asyncio.timeout(_SNAPSHOT_SECONDS):
            return await session._connection.snapshot()
    except (ClusterError, TimeoutError) as error:
        spec, problem = session._connection.spec, str(error) or "It does not answer."
        return Snapshot(spec.name, spec.provider, "unreachable", 0, problem=problem)


async def show_status(session: AsyncSession, as_json: bool) -> None:
    snapshot = await session._connection.snapshot()
    show(snapshot, render.status(snapshot), as_json)


async def _show_headline(session: AsyncSession, as_json: bool) -> None:
    snapshot = await session._connection.snapshot()
    show(snapshot, render.headline(snapshot), as_json)
