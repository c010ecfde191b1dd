"""Verbs about jobs."""

import itertools
import math
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import click
from rich.text import Text

from clustersession.api import starting
from clustersession.api.session import AsyncSession
from clustersession.client.job import AsyncJob
from clustersession.client.logs import LogReader
from clustersession.diagnosis.health import job_in_focus
from clustersession.frontends.cli import render
from clustersession.frontends.cli.common import (
    env_option,
    job_option,
    json_option,
    print_json,
    session_option,
    show,
    timeout_option,
    variables,
)
from clustersession.frontends.cli.follow import Printer, follow, print_logs
from clustersession.frontends.cli.frontend import frontend
from clustersession.frontends.cli.watching import how_to_go_on, show_job, watch_cell, watch_job
from clustersession.frontends.verbs import verb
from clustersession.host.cpus import usable_cpus
from clustersession.model.errors import BadInput
from clustersession.model.snapshot import ENDED, JobView
from clustersession.providers.options import split_words
from clustersession.runtimes.cells import client

_JOBS_NAMED = 8
_SPARE_SECONDS = 10  # A session that was made for one job waits this long for another.


def run_options(default_size: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The arguments and options that `run` and `sweep` share."""
    declared = [
        click.argument("target"),
        click.argument("args", nargs=-1, type=click.UNPROCESSED),
        session_option,
        click.option("--name", "job_name", help="What to call it in tables and charts."),
        click.option("--module", "-m", is_flag=True, help="TARGET is a module."),
        click.option("--no-python", "--no_python", is_flag=True, help="TARGET is any program."),
        click.option("--nodes", "--nnodes", metavar="N|MIN:MAX", help=f"Default: {default_size}."),
        click.option(
            "--ranks-per-node", "--nproc-per-node", "--nproc_per_node", metavar="N|gpu|cpu|auto"
        ),
        click.option("--max-restarts", "--max_restarts", type=int, help="Covers exceptions too."),
        click.option("--resume-args", default="", help="Appended on every attempt but the first."),
        click.option(
            "--output", "outputs", multiple=True, help="A file or folder that the job makes."
        ),
        click.option("--python", help="Another interpreter for this job."),
        click.option(
            "--runtime", default="ddp", help="Such as ddp or mpi, or roles such as ps=2,worker=2."
        ),
        click.option("--grace", default="10", metavar="TIME", help="From the signal to SIGKILL."),
        click.option(
            "--signal", default="SIGTERM", show_default=True, help="What asks the ranks to stop."
        ),
        click.option(
            "--hang-timeout", metavar="TIME", help="Restart it after so long without progress."
        ),
        click.option(
            "--warm/--cold", default=None, help="Fork the ranks, or not. Default: where safe."
        ),
        click.option(
            "--elastic/--no-elastic",
            default=True,
            help="Carry a Trainer's training through kills, or not.",
        ),
        click.option("--standalone", is_flag=True, hidden=True, expose_value=False),
        click.option(
            "--detach", "-d", is_flag=True, help="Return at once, and leave the job running."
        ),
        env_option,
        json_option,
    ]

    def declare(function: Callable[..., Any]) -> Callable[..., Any]:
        for each in reversed(declared):
            function = each(function)
        return function

    return declare


async def arguments_for_run(
    given: dict[str, Any], extensions: list[Callable[..., Any]]
) -> dict[str, Any]:
    """Those of `Session.run`, from the command line's."""
    options = dict(given)
    options["name"], options["nodes"] = options.pop("job_name"), _size(options["nodes"])
    options["ranks_per_node"] = _ranks_per_node(options["ranks_per_node"])
    for extension in extensions:
        await extension(options)
    options["env"] = variables(options["env"])
    options["resume_args"] = split_words(options["resume_args"])
    options["warm"] = "auto" if options["warm"] is None else options["warm"]
    return options


@verb(extensible=True, context_settings={"allow_interspersed_args": False})
@run_options(default_size="the whole session")
async def run(
    name: str | None,
    target: str,
    no_python: bool,
    detach: bool,
    as_json: bool,
    extensions: list[Callable[..., Any]],
    **options: Any,
) -> None:
    """Run TARGET on every rank, follow it, and exit with its status.

    Options come before TARGET. With no live session, a local one is started for this job.
    """
    options = await arguments_for_run(options, extensions)
    size, ranks = options["nodes"], options["ranks_per_node"]
    own = name is None and not starting.live_names()
    if own:
        if not (no_python or options["module"] or os.path.exists(target)):
            raise BadInput(f"There is no script {os.path.abspath(target)}.")
        nodes = size[1] if size else 1
        session = await starting.start(
            nodes=nodes, ranks_per_node=ranks, idle_timeout=_SPARE_SECONDS
        )
    else:
        session = await starting.attach(name)
    try:
        job = await session.run([target] if no_python else target, **options)
    except BaseException as error:
        if own:
            await starting.undo_start(session, error)
        raise
    frontend.get().set_result(job)
    if detach:
        click.echo(how_to_go_on(session, job), err=as_json)
        if as_json:
            print_json({"session": session.name, "job": job.id})
        return
    try:
        await watch_job(session, job, as_json)
    finally:
        if own and all(j.state in ENDED for j in (await session._connection.snapshot()).jobs):
            await session.stop()


@verb()
@click.argument("named", metavar="[NAME]", required=False)
@session_option
@job_option
@click.option(
    "--follow/--no-follow",
    "-f",
    "following",
    default=None,
    help="Whether to go on until it ends. Default: in a terminal, but not in a notebook.",
)
@json_option
async def attach(
    named: str | None, name: str | None, job_id: int | None, following: bool | None, as_json: bool
) -> None:
    """Follow a session's job or cell from its beginning, and exit with its status."""
    session = await starting.attach(named or name)
    frontend.get().set_result(session)
    follows = frontend.get().has_terminal if following is None else following
    snapshot = await session._connection.snapshot()
    if job_id is None and not as_json and (cell := await client.latest_work(session._connection)):
        await watch_cell(cell, follows)
    elif job_id is None and len(snapshot.running_jobs) > 1:
        show(snapshot, render.status(snapshot), as_json)
        click.echo(f"`{frontend.get().command} attach --job JOB` follows one job.", err=True)
    elif job_id or snapshot.jobs:
        await watch_job(session, await chosen_job(session.name, job_id), as_json, follows)
    else:
        show(snapshot, render.status(snapshot), as_json)


@verb()
@session_option
@click.option("--job", "-j", "job_id", type=int, help="Default: all jobs; with -f, those that run.")
@click.option("--rank", "-r", type=int, multiple=True)
@click.option("--node", multiple=True)
@click.option("--role", help="Such as ps, ps/0, mpirun, or a task's name.")
@click.option("--grep", metavar="REGEX")
@click.option("--tail", "-n", type=int, help="Only this many of the last lines.")
@click.option("--follow", "-f", "following", is_flag=True, help="Go on until the job ends.")
@click.option("--all", "whole", is_flag=True, help="Do not fold a message that floods.")
@json_option
async def logs(
    name: str | None,
    job_id: int | None,
    tail: int | None,
    following: bool,
    whole: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """Print the ranks' output. With --json, an object a line."""
    session = await starting.attach(name)
    job = await session.job(job_id) if job_id is not None else None
    snapshot = await session._connection.snapshot()
    if following and job is None and snapshot.jobs and len(snapshot.running_jobs) < 2:
        job = await _current_job(session)
    number = job.id if job else None
    reader = LogReader(session._connection, number, **{k: v or None for k, v in filters.items()})
    names_jobs = job is None and _have_overlapped(snapshot.jobs)
    if not following:
        await print_logs(reader, tail, Printer(as_json, not whole, names_jobs))
        return
    is_plain = whole or names_jobs
    printer = (
        Printer(as_json, not whole, names_jobs) if is_plain else frontend.get().printer(as_json)
    )
    if tail is not None:
        printer.lines(await reader.read_last(tail))
    await follow(session._connection, number, reader, printer, until_idle=bool(snapshot.jobs))


@verb()
@click.argument("numbered", metavar="[JOB]", type=int, required=False)
@session_option
@job_option
@click.option("--all", "every", is_flag=True, help="Every job that runs or is queued.")
@timeout_option
@json_option
async def cancel(
    numbered: int | None,
    name: str | None,
    job_id: int | None,
    every: bool,
    timeout: str | None,
    as_json: bool,
) -> None:
    """End a job, or interrupt the running cell. The nodes stay."""
    session = await starting.attach(name, timeout=timeout)
    connection = session._connection
    if every and (numbered, job_id) != (None, None):
        raise BadInput("Give either a job or --all.")
    if every:
        await _cancel_all(session, timeout, as_json)
        return
    if numbered is None and job_id is None and (cell := await client.halt_running(connection)):
        show({"cell": cell}, Text(f"Cell {cell} was interrupted."), as_json)
        return
    job = await chosen_job(name, job_id if numbered is None else numbered, timeout)
    await job.cancel(timeout=timeout)
    await show_job(job, as_json)


@verb()
@session_option
@job_option
@timeout_option
@json_option
async def pause(name: str | None, job_id: int | None, timeout: str | None, as_json: bool) -> None:
    """Hold an elastic loop at its next step boundary."""
    job = await chosen_job(name, job_id, timeout)
    await job.pause(timeout)
    await show_job(job, as_json)


@verb()
@session_option
@job_option
@timeout_option
@json_option
async def resume(name: str | None, job_id: int | None, timeout: str | None, as_json: bool) -> None:
    """Let a paused loop go on, and every rank that is at a breakpoint."""
    job = await chosen_job(name, job_id, timeout, prefers=lambda view: view.state == "paused")
    await job.resume(timeout)
    await show_job(job, as_json)


@verb("eval")
@click.argument("code")
@session_option
@job_option
@timeout_option
@json_option
async def evaluate(
    code: str, name: str | None, job_id: int | None, timeout: str | None, as_json: bool
) -> None:
    """Run CODE on every rank of an elastic loop, and print each rank's value."""
    job = await chosen_job(name, job_id, timeout)
    values = [repr(value) for value in await job.eval(code, timeout)]
    show(values, Text("\n".join(f"[{r}] {value}" for r, value in enumerate(values))), as_json)


async def chosen_job(
    name: str | None,
    job_id: int | None,
    timeout: str | None = None,
    prefers: Callable[[JobView], bool] = lambda _: False,
) -> AsyncJob:
    """Of several that run, one that alone is preferred needs no number."""
    session = await starting.attach(name, timeout=timeout)
    return await (_current_job(session, prefers) if job_id is None else session.job(job_id))


async def _current_job(
    session: AsyncSession, prefers: Callable[[JobView], bool] = lambda _: False
) -> AsyncJob:
    snapshot = await session._connection.snapshot()
    if len(preferred := list(filter(prefers, snapshot.running_jobs))) == 1:
        return await session.job(preferred[0].id)
    if len(running := snapshot.running_jobs) > 1:
        listed = ", ".join(f"{view.id} ({view.name})" for view in running[:_JOBS_NAMED])
        more = ", and more" if len(running) > _JOBS_NAMED else ""
        raise BadInput(f"Several jobs run: {listed}{more}. Choose one with --job.")
    view = job_in_focus(snapshot)
    return await session.job(view.id if view else None)


async def _cancel_all(session: AsyncSession, timeout: str | None, as_json: bool) -> None:
    views = (await session._connection.snapshot()).jobs
    jobs = [AsyncJob(session._connection, v.id, v.name) for v in views if v.state not in ENDED]
    for job in reversed(jobs):  # or each queued job would start as the one before it ends
        await job.cancel(wait=False, timeout=timeout)
    for job in jobs:
        await job.cancel(timeout=timeout)
    ended = [await job._view() for job in jobs]
    show(ended, Text("\n").join(map(render.job_line, ended)) or Text("No job is running."), as_json)


def _have_overlapped(jobs: Iterable[JobView]) -> bool:
    spans = sorted((job.began, job.ended or math.inf) for job in jobs if job.began)
    return any(began < ended for (_, ended), (began, _) in itertools.pairwise(spans))


def _size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d+)(?::(\d+))?", text)):
        raise BadInput(f"--nnodes takes a number or a range such as 1:4, not {text!r}.")
    return int(found[1]), int(found[2] or found[1])


def _ranks_per_node(text: str | None) -> int | None:
    if text is None or text in ("gpu", "auto"):
        return None
    if text != "cpu" and not text.isdigit():
        raise BadInput(f"--nproc-per-node takes a number, 'gpu', 'cpu' or 'auto', not {text!r}.")
    return usable_cpus() if text == "cpu" else int(text)
