"""Options and helpers that the verbs share."""

import dataclasses
import json
import math
import os
import sys
from collections.abc import Iterable
from typing import Any

import click
from rich.console import RenderableType
from rich.text import Text

from clustersession.frontends.cli.console import PlainTextConsole
from clustersession.model.errors import BadInput, ClusterError, JobFailed, Timeout

session_option = click.option(
    "--session",
    "-s",
    "name",
    metavar="NAME",
    envvar="CLUSTERSESSION_SESSION",
    help="Default: the only live session, or else the last one.",
)
job_option = click.option(
    "--job", "-j", "job_id", type=int, help="Default: the one job that runs, or else the latest."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
timeout_option = click.option(
    "--timeout", metavar="TIME", help="Stop waiting after, say, 90 or 5m."
)
wait_option = click.option(
    "--wait/--no-wait", default=True, help="Whether to wait until it is done."
)
env_option = click.option(
    "--env",
    "-e",
    multiple=True,
    metavar="NAME[=VALUE]",
    help="May be repeated. A name alone takes this shell's value, which keeps it out of `ps`.",
)


def variables(pairs: Iterable[str]) -> dict[str, str]:
    split = [pair.partition("=") for pair in pairs]
    for name, equals, _ in split:
        if not equals and name not in os.environ:
            raise BadInput(f"--env takes NAME=VALUE, and {name!r} has no value.")
    return {name: value if equals else os.environ[name] for name, equals, value in split}


def is_confirmed(question: str) -> bool:
    click.echo(f"{question} [y/N] ", nl=False)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def show(value: object, text: RenderableType, as_json: bool) -> None:
    if as_json:
        print_json(value)
    else:
        PlainTextConsole(soft_wrap=isinstance(text, Text)).print(text)


def print_json(value: object) -> None:
    click.echo(json.dumps(_plain(value)))


def exit_status(error: ClusterError) -> int:
    if isinstance(error, JobFailed) and (code := error.diagnosis.exit_code):
        return code if code > 0 else 128 - code
    if isinstance(error, BadInput):
        return 2
    return 124 if isinstance(error, Timeout) else 1


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
