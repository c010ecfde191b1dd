"""The `clustersession` command: its verbs, and the exit status for each kind of error."""

import sys

import click

from clustersession import __version__
from clustersession.frontends.cli import (
    cloud_verbs,
    demo,
    diagnosis_verbs,
    job_verbs,
    node_verbs,
    prune,
    session_verbs,
    top,
)
from clustersession.frontends.cli.common import exit_status
from clustersession.model.errors import ClusterError


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def verbs() -> None:
    """Get nodes, train on them, and kill, restart or rescale them while training runs."""


for verb in (*session_verbs.VERBS, *job_verbs.VERBS, *node_verbs.VERBS, top.top, demo.demo):
    verbs.add_command(verb)
for verb in (*diagnosis_verbs.VERBS, cloud_verbs.gc, prune.prune):
    verbs.add_command(verb)


def main() -> None:
    try:
        sys.exit(verbs(prog_name="clustersession", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except ClusterError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(exit_status(error))
