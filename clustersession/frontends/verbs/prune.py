"""`prune`: remove the history of sessions that ended long ago."""

import time

import click

from clustersession.frontends.cli import render
from clustersession.frontends.cli.common import is_confirmed, json_option, print_json
from clustersession.frontends.cli.console import PlainTextConsole
from clustersession.frontends.verbs import verb
from clustersession.history import pruning
from clustersession.history import sessions as stored
from clustersession.history.pruning import Leftover
from clustersession.model.durations import seconds
from clustersession.model.errors import BadInput
from clustersession.model.sizes import size_in_words
from clustersession.model.words import counted, suggestion


@verb(only="terminal")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option(
    "--older-than", metavar="TIME", default="30d", help="Since it ended. Default: 30d; 0 is all."
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@json_option
def prune(names: tuple[str, ...], older_than: str, yes: bool, as_json: bool) -> None:
    """Remove ended sessions, with their logs, metrics and results. A live one is never touched.

    With NAMEs, only sessions of those names. With --json, nothing is removed without --yes.
    """
    age = seconds(older_than, "--older-than")
    known = [path.name for path in (stored.home() / "sessions").glob("*")]
    for name in names:
        if name not in known:
            raise BadInput(f"There is no session {name!r}{suggestion(name, known)}")
    found = pruning.leftovers(time.time() - age, names)
    if as_json:
        print_json([{**vars(each), "removed": yes and pruning.remove(each)} for each in found])
    elif not found:
        click.echo(f"No session ended more than {older_than} ago.")
    else:
        PlainTextConsole().print(render.table(("kind", "name", "ended", "size"), map(_row, found)))
        agreed = yes or is_confirmed(f"Remove {_summary(found)}?")
        gone = [each for each in found if pruning.remove(each)] if agreed else []
        click.echo(f"Removed {_summary(gone)}." if gone else "Nothing was removed.")


def _row(leftover: Leftover) -> tuple[str, ...]:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(leftover.time))
    return leftover.kind, leftover.name, when, size_in_words(leftover.bytes)


def _summary(found: list[Leftover]) -> str:
    bundles = sum(each.kind == "bundle" for each in found)
    what = counted(len(found) - bundles, "session")
    what += f" and {counted(bundles, 'cached bundle')}" if bundles else ""
    return f"{what} ({size_in_words(sum(each.bytes for each in found))})"
