"""What only a notebook has: cells, and moving variables between its kernel and the ranks."""

import re
from typing import Any

import click

from clustersession.api.session import AsyncSession
from clustersession.client.job import AsyncJob
from clustersession.frontends.cli.common import session_option
from clustersession.frontends.jupyter.notebook import Notebook, current_notebook
from clustersession.frontends.verbs import verb
from clustersession.model import checks
from clustersession.model.errors import BadInput
from clustersession.model.snapshot import ENDED
from clustersession.model.words import counted, ranges, suggestion
from clustersession.runtimes.cells import live
from clustersession.runtimes.cells.client import run_cell
from clustersession.runtimes.cells.messages import CellKind


@verb(only="cell magic")
@click.option("--ranks", "--rank", "-r", metavar="0,2-3", help="Only on these ranks.")
@click.option("--setup", is_flag=True, help="New ranks replay it. It may not communicate.")
@click.option("--background", is_flag=True, help="Run it as a job, and free the kernel.")
@click.option("--live", is_flag=True, help="Run it in the job's elastic loop, between two steps.")
@session_option
@click.pass_obj
async def cell(source: str, /, name: str | None, ranks: str | None, **modes: bool) -> None:
    """Run the cell on all ranks, which keep their variables from one cell to the next.

    The process group is ready, and `rank`, `world_size` and `device` are defined.
    """
    chosen = [mode for mode, on in {"ranks": ranks is not None, **modes}.items() if on]
    if len(chosen) > 1:
        raise BadInput(f"--{chosen[0]} and --{chosen[1]} do not go together.")
    notebook = current_notebook()
    session, source = await notebook.session(name), _as_python(notebook, source)
    if modes["live"]:
        await live.run_live(session._connection, source)
        return
    kind: CellKind = "setup" if modes["setup"] else "background" if modes["background"] else "plain"
    run = await run_cell(session._connection, session._cell(source, kind, _ranks(ranks), True))
    if kind == "background":
        notebook.set_result(run.job())
    else:
        await run.check()


@verb(only="notebook")
@click.argument("variables", nargs=-1, required=True)
@session_option
async def push(variables: tuple[str, ...], name: str | None) -> None:
    """Copy VARIABLES from the kernel to every rank, those that come later included."""
    notebook = current_notebook()
    known = notebook.shell.user_ns
    names = [each for word in variables for each in word.split(",") if each]
    if missing := next((each for each in names if each not in known), None):
        raise BadInput(f"The notebook has no variable {missing!r}{suggestion(missing, known)}")
    session = await notebook.session(name)
    await session.push(**{each: known[each] for each in names})


@verb(only="notebook")
@click.argument("variables", nargs=-1, required=True)
@click.option("--rank", "-r", type=click.IntRange(0), help="Default: 0.")
@click.option("--ranks", metavar="0,2-3|all", help="Make each variable a list, in rank order.")
@click.option("--job", "-j", "job_id", type=int, help="Default: the loop that runs, if one does.")
@session_option
async def pull(
    variables: tuple[str, ...],
    name: str | None,
    job_id: int | None,
    rank: int | None,
    ranks: str | None,
) -> None:
    """Copy VARIABLES from a rank to the kernel. Each is a NAME, or NAME=EXPRESSION."""
    if rank is not None and ranks is not None:
        raise BadInput("--rank and --ranks do not go together.")
    wanted = {word.partition("=")[0]: word.split("=", 1)[-1] for word in variables}
    notebook, source = current_notebook(), "".join(f"({each}), " for each in wanted.values())
    session = await notebook.session(name)
    chosen = [rank or 0] if ranks is None else _ranks(ranks)
    if job := await _job_with_loop(session, job_id):
        rows = await _from_loop(job, source, chosen)
    else:
        run = await run_cell(session._connection, session._cell(source, "pull", chosen, False))
        rows = await run.values()
    columns = (list(column) if ranks else column[0] for column in zip(*rows, strict=True))
    notebook.shell.user_ns.update(zip(wanted, columns, strict=True))


@verb(only="notebook")
@session_option
async def reset(name: str | None) -> None:
    """End the cell workers, and forget their variables, the pushes and the setup cells."""
    await (await current_notebook().session(name)).reset_cells()


async def _job_with_loop(session: AsyncSession, id: int | None) -> AsyncJob | None:
    jobs = (await session._connection.snapshot()).jobs
    loops = [job.id for job in jobs if job.elastic and job.state not in ENDED]
    if id is None and len(loops) > 1:
        raise BadInput(f"Jobs {ranges(loops)} are running; choose one with --job.")
    return await session.job(id or loops[0]) if id or loops else None


async def _from_loop(job: AsyncJob, source: str, ranks: list[int] | None) -> list[Any]:
    """Between two steps. The other ranks run nothing, and so send nothing."""
    if ranks is None:
        return await job.eval(source)
    own_rank = "__import__('torch').distributed.get_rank()"
    rows = await job.eval(f"({source}) if {own_rank} in {ranks} else None")
    if (beyond := max(ranks)) >= len(rows):
        raise BadInput(f"There is no rank {beyond}: job {job.id} has {counted(len(rows), 'rank')}.")
    return [rows[rank] for rank in sorted(set(ranks))]


def _as_python(notebook: Notebook, source: str) -> str:
    """Expands IPython's syntax, and keeps the editor's line numbers, where the magic is line 1."""
    if re.search(r"(^|=)\s*[!%?]|\?$", source, re.MULTILINE):
        blank = len(source) - len(source.lstrip("\n"))
        source = "\n" * blank + notebook.shell.input_transformer_manager.transform_cell(source)
    return "\n" + source


def _ranks(text: str | None) -> list[int] | None:
    return None if text is None or text == "all" else checks.rank_list(text, "--ranks")
