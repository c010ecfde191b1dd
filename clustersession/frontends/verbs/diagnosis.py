"""Verbs that say what is wrong with a job."""

from pathlib import Path

import click
from rich.text import Text

from clustersession.api import starting
from clustersession.diagnosis.health import job_in_focus
from clustersession.diagnosis.stacks import in_words, merge
from clustersession.frontends.cli import render
from clustersession.frontends.cli.common import job_option, json_option, session_option, show
from clustersession.frontends.cli.report import HtmlReport
from clustersession.frontends.verbs import verb
from clustersession.frontends.verbs.jobs import chosen_job
from clustersession.host.folders import open_privately
from clustersession.model.errors import BadInput
from clustersession.model.orders import NO_JOB
from clustersession.model.stacks import Stack
from clustersession.protocol.requests import Taken, TakeStacks
from clustersession.runtimes.cells.client import current_view


@verb()
@session_option
@job_option
@json_option
async def why(name: str | None, job_id: int | None, as_json: bool) -> None:
    """Say what holds a job up, or what caused its latest failure."""
    if job_id is None and (taken := await _of_running_cell(name)):
        show(None, Text(f"A cell is running: {in_words(taken)}."), as_json)
        return
    running = (await (await starting.attach(name))._connection.snapshot()).running_jobs
    if job_id is None and len(running) > 1:
        texts = (render.job_line(v).append(f"\n{v.why or v.warning}".rstrip()) for v in running)
        show({view.id: view.why for view in running}, Text("\n").join(texts), as_json)
        return
    view = await (await chosen_job(name, job_id))._view()
    healthy = render.job_line(view).append(f"\n{view.warning}" if view.warning else "")
    show(view.why, healthy if view.why is None else Text(str(view.why)), as_json)


@verb()
@session_option
@job_option
@json_option
async def stacks(name: str | None, job_id: int | None, as_json: bool) -> None:
    """Show every rank's Python stack, equal ones merged."""
    taken = await _of_running_cell(name) if job_id is None else ()
    merged = merge(taken) if taken else await (await chosen_job(name, job_id)).stacks()
    groups = [{"ranks": g.ranks, "frames": list(map(vars, g.frames))} for g in merged.groups]
    show(groups, Text(merged), as_json)


@verb()
@click.argument("path", required=False, type=click.Path(path_type=Path))
@click.option("--output", "-o", type=click.Path(path_type=Path), help="The same as PATH.")
@session_option
@job_option
@json_option
async def report(
    path: Path | None, output: Path | None, name: str | None, job_id: int | None, as_json: bool
) -> None:
    """Write one HTML file about a job, without secrets, to send to an administrator."""
    session = await starting.attach(name)
    snapshot = await session._connection.snapshot()
    job = job_in_focus(snapshot) if job_id is None else await (await session.job(job_id))._view()
    path = output or path or Path()
    if path.is_dir():
        path /= f"{session.name}{f'-job-{job.id}' if job else ''}-report.html"
    page = await HtmlReport(session._connection, snapshot, job).write()
    try:
        with open(path, "w", encoding="utf-8", opener=open_privately) as file:
            file.write(page)
    except OSError as error:
        raise BadInput(f"Cannot write the report to {path}: {error.strerror}.") from None
    show({"path": str(path)}, Text(f"Wrote {path}. Read it before you send it."), as_json)


async def _of_running_cell(name: str | None) -> tuple[Stack, ...]:
    connection = (await starting.attach(name))._connection
    if (await current_view(connection)).running is None:
        return ()
    taken: Taken = await connection.read(TakeStacks(NO_JOB))
    return taken.stacks
