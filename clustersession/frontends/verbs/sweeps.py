"""Verbs about several jobs at once."""

import asyncio
import json
from collections.abc import Callable, Iterable
from typing import Any

import click

from clustersession.api import starting
from clustersession.api.session import AsyncSession
from clustersession.client.job import AsyncJob
from clustersession.client.waiting import Wait
from clustersession.frontends.cli import render
from clustersession.frontends.cli.common import json_option, print_json, session_option, show
from clustersession.frontends.cli.frontend import frontend
from clustersession.frontends.verbs import verb
from clustersession.frontends.verbs.jobs import arguments_for_run, run_options
from clustersession.model.errors import BadInput, ClusterError
from clustersession.model.snapshot import ENDED, JobView, Snapshot
from clustersession.model.words import counted, printable, ranges


@verb(extensible="run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--grid",
    "-g",
    multiple=True,
    required=True,
    metavar="ARGUMENT=VALUE,...",
    help="Such as --lr=0.1,0.01. May be repeated.",
)
@run_options(default_size="1 for each job")
async def sweep(
    name: str | None,
    target: str,
    no_python: bool,
    detach: bool,
    as_json: bool,
    grid: tuple[str, ...],
    extensions: list[Callable[..., Any]],
    **given: Any,
) -> None:
    """Run TARGET once for each combination of a grid, side by side, and wait for all.

    Options come before TARGET. It fails unless every job succeeds.
    """
    options = await arguments_for_run({**given, "nodes": given["nodes"] or "1"}, extensions)
    session = await starting.attach(name)
    started = await session.sweep([target] if no_python else target, _grid(grid), **options)
    frontend.get().set_result(started)
    snapshot = await (session._connection.snapshot() if detach else _wait_for(session, started))
    views = [snapshot.jobs[job.id - 1] for job in started]
    show(views, render.jobs(views), as_json)
    if not detach and (others := [view.id for view in views if view.state != "succeeded"]):
        command = f"{frontend.get().command} why --job {others[0]}"
        raise ClusterError(
            f"{len(others)} of {counted(len(views), 'job')} did not succeed; see `{command}`."
        )


@verb()
@session_option
@json_option
async def jobs(name: str | None, as_json: bool) -> None:
    """List every job, with its arguments, its nodes and its latest figures."""
    views = (await (await starting.attach(name))._connection.snapshot()).jobs
    show(views, render.jobs(views), as_json)


@verb()
@session_option
@click.option("--job", "-j", "job_ids", type=int, multiple=True, help="Default: all jobs.")
@json_option
async def history(name: str | None, job_ids: tuple[int, ...], as_json: bool) -> None:
    """Print what the jobs have reported, as CSV. A notebook gets a DataFrame."""
    session = await starting.attach(name)
    chosen = [(await session.job(number)).id for number in job_ids]
    table = await session.history()
    table = table[table["job"].isin(chosen)].reset_index(drop=True) if chosen else table
    if as_json:
        print_json(
            json.loads(table.to_json(orient="records", date_format="iso", double_precision=15))
        )
    elif frontend.get().has_terminal:
        click.echo(printable(table.to_csv(index=False)), nl=False)
    else:
        frontend.get().set_result(table)


def _grid(texts: Iterable[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for key, _, values in (text.partition("=") for text in texts):
        if key in grid:
            raise BadInput(f"--grid has {key} twice; give all its values in one.")
        grid[key] = [value.strip() for value in values.split(",")]
        if not all(grid[key]):
            raise BadInput(f"--grid lacks a value for {key}; write it as in --grid --lr=0.1,0.01.")
    return grid


async def _wait_for(session: AsyncSession, started: list[AsyncJob]) -> Snapshot:
    """Say whenever one of the jobs changes its state."""
    said: dict[int, tuple[str, str]] = {}

    def obstacle(snapshot: Snapshot) -> str | None:
        views: list[JobView] = [snapshot.jobs[job.id - 1] for job in started]
        for view in (view for view in views if view.queue_position is None):
            if view.attempt and said.get(view.id) != (view.state, view.reason):
                said[view.id] = view.state, view.reason
                click.echo(printable(render.job_line(view).plain), err=True)
        return None if all(view.state in ENDED for view in views) else ""

    try:
        return await Wait("the sweep", None).until(session._connection, obstacle)
    except asyncio.CancelledError:
        command, which = frontend.get().command, ranges(job.id for job in started)
        click.echo(
            f"\nJobs {which} are left running. `{command} jobs` lists them, and "
            f"`{command} cancel --all` ends every job.",
            err=True,
        )
        raise
