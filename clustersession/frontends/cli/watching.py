"""Shows a job or a cell from its beginning: so far, or to its end."""

import asyncio

import click

from clustersession.api.session import AsyncSession
from clustersession.client.job import AsyncJob
from clustersession.client.logs import LogReader
from clustersession.frontends.cli import render
from clustersession.frontends.cli.common import print_json, show
from clustersession.frontends.cli.follow import follow, print_so_far
from clustersession.frontends.cli.frontend import frontend
from clustersession.model.errors import CellFailed
from clustersession.runtimes.cells import client


async def show_job(job: AsyncJob, as_json: bool) -> None:
    view = await job._view()
    show(view, render.job_line(view), as_json)


async def watch_job(
    session: AsyncSession, job: AsyncJob, as_json: bool, follows: bool = True
) -> None:
    connection, printer = session._connection, frontend.get().printer(as_json)
    reader = LogReader(connection, job.id)
    if not follows:
        await print_so_far(reader, printer)
        await show_job(job, as_json)
        return
    prompts = frontend.get().can_prompt and not as_json
    try:
        await follow(connection, job.id, reader, printer, events=True, prompts=prompts)
    except asyncio.CancelledError:
        _notice(f"\n{how_to_go_on(session, job)}")
        raise
    view = await job._view()
    if as_json:
        print_json(view)
    job._raise_unless_succeeded(view)


async def watch_cell(cell: client.CellRun, follows: bool) -> None:
    if follows:
        try:
            await cell.follow()
        except asyncio.CancelledError:
            _notice(f"\nCell {cell.view.number} is left running.")
            raise
        await cell.check()
        return
    await cell.catch_up()
    view = cell.view
    if view.job:
        await show_job(cell.job(), as_json=False)
    elif view.errors:
        _notice(f"Cell {view.number} failed. {CellFailed(view.errors)}")
    elif view.ended:
        _notice(f"Cell {view.number} {'was interrupted' if view.interrupted else 'has finished'}.")
    if not view.ended:
        _notice(f"`{frontend.get().command} attach --follow` follows cell {view.number}.")


def _notice(message: str) -> None:
    """A notebook has stderr on red, as if something had gone wrong."""
    click.echo(message, err=frontend.get().has_terminal)


def how_to_go_on(session: AsyncSession, job: AsyncJob) -> str:
    command, which = frontend.get().command, f"--session {session.name} --job {job.id}"
    flag = "" if frontend.get().has_terminal else " --follow"
    return (
        f"Job {job.id} is left running.\n"
        f"  To follow it:  {command} attach {which}{flag}\n"
        f"  To cancel it:  {command} cancel {which}"
    )
