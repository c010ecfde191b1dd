"""Verbs about sessions and their nodes."""

from typing import Any

import click
from rich.text import Text

from clustersession.cli import render
from clustersession.cli.common import (
    blocking,
    env_option,
    json_option,
    session_option,
    show,
    timeout_option,
    variables,
    wait_option,
    words,
)
from clustersession.client import starting
from clustersession.client.session import Session
from clustersession.client.tables import RowReader
from clustersession.providers.local import Local
from clustersession.wire.requests import ReadTable


@click.command()
@click.argument("provider", required=False)
@click.option("--name", "-s", "--session", default="default", show_default=True)
@click.option("--nodes", "-n", "--nnodes", type=int, default=1, show_default=True)
@click.option("--ranks-per-node", "--nproc-per-node", type=int, help="Default: one a GPU, else 1.")
@click.option("--gpus", type=int, help="GPUs for each node.")
@click.option("--python", help="The nodes' interpreter.")
@click.option("--setup", help="Shell commands that come first, such as 'conda activate ml'.")
@click.option("--wrapper", default="", help="A command that each node runs inside.")
@click.option("--workdir", help="Where ranks run. Default: where `run` is called.")
@click.option("--idle-timeout", metavar="TIME", help="Stop after this long without a job.")
@click.option("--auto-replace/--no-auto-replace", default=True, help="Renew nodes that die.")
@click.option("--warm/--no-warm", default=True, help="Keep torch imported on each node.")
@env_option
@wait_option
@timeout_option
@json_option
@blocking
async def up(
    provider: str | None,
    gpus: int | None,
    env: list[str],
    wrapper: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Start a session, or attach to the live one of that name."""
    chosen = provider if gpus is None else Local(gpus)
    session = await starting.start(chosen, env=variables(env), wrapper=words(wrapper), **options)
    await _show(session, as_json)


@click.command()
@json_option
@blocking
async def ls(as_json: bool) -> None:
    """List the sessions."""
    snapshots = [await session._connection.snapshot() for session in await starting.sessions()]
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


@click.command()
@session_option
@json_option
@blocking
async def status(name: str | None, as_json: bool) -> None:
    """Show a session's nodes, jobs and ranks."""
    await _show(await starting.attach(name), as_json)


@click.command()
@session_option
@json_option
@blocking
async def events(name: str | None, as_json: bool) -> None:
    """Show a session's timeline."""
    session = await starting.attach(name)
    rows = await RowReader(session._connection, ReadTable("events")).read()
    show(rows, Text("\n").join(map(render.event, rows)), as_json)


@click.command()
@click.argument("node")
@click.option("--replace", is_flag=True, help="Ask for another node in its place.")
@session_option
@wait_option
@timeout_option
@json_option
@blocking
async def kill(name: str | None, as_json: bool, **options: Any) -> None:
    """End a node now, and release it."""
    session = await starting.attach(name)
    await session.kill(**options)
    await _show_briefly(session, as_json)


@click.command()
@click.argument("node")
@session_option
@wait_option
@timeout_option
@json_option
@blocking
async def restart(name: str | None, as_json: bool, **options: Any) -> None:
    """Give a node new processes on the same allocation."""
    session = await starting.attach(name)
    await session.restart(**options)
    await _show_briefly(session, as_json)


@click.command()
@click.argument("n", type=int)
@session_option
@wait_option
@timeout_option
@json_option
@blocking
async def scale(name: str | None, as_json: bool, **options: Any) -> None:
    """Change the number of nodes to N."""
    session = await starting.attach(name)
    await session.scale(**options)
    await _show_briefly(session, as_json)


@click.command()
@click.argument("named", metavar="[NAME]", required=False)
@session_option
@wait_option
@timeout_option
@json_option
@blocking
async def down(named: str | None, name: str | None, as_json: bool, **options: Any) -> None:
    """Stop a session and release its nodes. Its history stays."""
    session = await starting.attach(named or name)
    await session.stop(**options)
    await _show_briefly(session, as_json)


async def _show(session: Session, as_json: bool) -> None:
    snapshot = await session._connection.snapshot()
    show(snapshot, render.status(snapshot), as_json)


async def _show_briefly(session: Session, as_json: bool) -> None:
    snapshot = await session._connection.snapshot()
    show(snapshot, render.headline(snapshot), as_json)


VERBS = (up, ls, status, events, kill, restart, scale, down)
