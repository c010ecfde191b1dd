"""`--runtime ps=2,worker=2`, and the options that go with it."""

from typing import Any

import click

from clustersession.frontends.verbs import extends
from clustersession.model.errors import BadInput
from clustersession.runtimes.roles.client import Roles


@extends("run")
@click.option("--order", metavar="ROLE,...", help="Each starts when the one before is ready.")
@click.option(
    "--ready", multiple=True, metavar="ROLE=REGEX", help="Default: it listens on its port."
)
@click.option("--ready-timeout", metavar="TIME", help="Default: 10m.")
@click.option("--servers", metavar="ROLE,...", help="Stopped once the others have finished.")
@click.option("--logs", multiple=True, metavar="GLOB", help="Files that the roles log to.")
@click.option("--scratch", metavar="FOLDER", help="Where {scratch} is made.")
async def run_with_roles(arguments: dict[str, Any], **options: Any) -> None:
    """Replaces a list of roles among the arguments of `Session.run` with a `Roles`."""
    given = {name: value for name, value in options.items() if value not in (None, ())}
    runtime = arguments["runtime"]
    if not isinstance(runtime, str) or "=" not in runtime:
        if given:
            option = "--" + next(iter(given)).replace("_", "-")
            raise BadInput(f"{option} is for roles, as in --runtime ps=2,worker=2.")
        return
    for name in given.keys() & {"order", "servers"}:
        given[name] = [role.strip() for role in given[name].split(",") if role.strip()]
    given["ready"] = _pairs(given.get("ready", ()), "--ready takes ROLE=REGEX")
    counts = _pairs(runtime.split(","), "--runtime takes roles such as ps=2,worker=2")
    for role, count in counts.items():
        if role in options:
            raise BadInput(f"{role!r} is an option, and cannot be a role's name.")
        given[role] = int(count) if count.strip().isdecimal() else count
    arguments["runtime"] = Roles(**given)


def _pairs(texts: list[str], usage: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            raise BadInput(f"{usage}, not {text!r}.")
        if name.strip() in pairs:
            raise BadInput(f"{usage}, and {name.strip()!r} is there twice.")
        pairs[name.strip()] = value
    return pairs
