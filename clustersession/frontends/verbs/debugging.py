"""Verbs that look inside a running job."""

from pathlib import Path

import click
from rich.text import Text

from clustersession.frontends.cli.common import (
    job_option,
    json_option,
    session_option,
    show,
    timeout_option,
)
from clustersession.frontends.cli.frontend import frontend
from clustersession.frontends.verbs import verb
from clustersession.frontends.verbs.jobs import chosen_job
from clustersession.model import checks


@verb()
@session_option
@job_option
@click.option("--rank", "-r", type=int, help="Default: the lowest that is stopped.")
@timeout_option
async def debug(
    name: str | None, job_id: int | None, rank: int | None, timeout: str | None
) -> None:
    """Open a pdb prompt on a rank that is at a breakpoint()."""
    job = await chosen_job(name, job_id, timeout, prefers=lambda view: bool(view.breakpoints))
    await job.debug(rank, timeout=timeout)


@verb()
@session_option
@job_option
@click.option("--steps", "-n", type=int, default=5, show_default=True)
@click.option("--ranks", "--rank", "-r", metavar="0,2-3", help="Default: all.")
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    default=".",
    help="The trace's file or folder. Default: the current folder.",
)
@timeout_option
@json_option
async def profile(
    name: str | None,
    job_id: int | None,
    steps: int,
    ranks: str | None,
    output: Path,
    timeout: str | None,
    as_json: bool,
) -> None:
    """Record torch.profiler on the live ranks, and show what their steps spend time on."""
    chosen = None if ranks is None else checks.rank_list(ranks, "--ranks")
    job = await chosen_job(name, job_id, timeout)
    taken = await job.profile(steps, chosen, path=output, timeout=timeout)
    if as_json or frontend.get().has_terminal:
        show({"trace": str(taken.trace), "table": taken.rows}, Text(repr(taken)), as_json)
    else:
        frontend.get().set_result(taken)
