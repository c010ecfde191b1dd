"""`dashboard`: the widget of a session or a job."""

import click

from clustersession.api import starting
from clustersession.frontends.cli.common import session_option
from clustersession.frontends.jupyter.notebook import current_notebook
from clustersession.frontends.verbs import verb


@verb(only="notebook")
@session_option
@click.option("--job", "-j", "job_id", type=int, help="Default: all of the session.")
async def dashboard(name: str | None, job_id: int | None) -> None:
    """Show live charts, logs and controls."""
    session = await starting.attach(name)
    subject = session if job_id is None else await session.job(job_id)
    current_notebook().result = subject.dashboard()
