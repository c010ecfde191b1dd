"""The `clustersession` command: its verbs, and the exit status for each kind of error."""

import sys

import click

from clustersession import __version__
from clustersession.frontends.cli.common import exit_status
from clustersession.frontends.verbs import VerbGroup
from clustersession.model.errors import ClusterError


@click.group(cls=VerbGroup, place="terminal")
@click.version_option(__version__)
def verbs() -> None:
    """Get nodes, train on them, and kill, restart or rescale them while training runs."""


def main() -> None:
    try:
        sys.exit(verbs(prog_name="clustersession", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        click.echo("Interrupted.", err=True)
        sys.exit(130)
    except ClusterError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(exit_status(error))
