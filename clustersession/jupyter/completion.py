"""Tab completion for the magics."""

import asyncio
import contextlib
import itertools
from typing import Any

import click
from IPython.core.error import TryNext

from clustersession.client import profiles, starting
from clustersession.client.portal import run_blocking
from clustersession.jupyter import cell_verbs
from clustersession.jupyter.notebook import Notebook
from clustersession.model.errors import ClusterError

_PATIENCE_SECONDS = 1.0


def complete(notebook: Notebook, verbs: click.Group, event: Any) -> list[str]:
    """IPython keeps those that begin with what has been typed."""
    before, _, line = event.text_until_cursor.partition("%cluster")
    *typed, word = line.replace("=", " ").split(" ")
    typed = [each for each in typed if each]
    command = cell_verbs.cell if before.endswith("%") else None
    if command is None and typed:
        command = verbs.commands.get(typed[0])
    choices = list(verbs.commands) if command is None else _choices(notebook, command, typed, word)
    if not choices:
        raise TryNext  # files and variables, as anywhere
    # IPython's own word can be shorter than ours: to it, a dash begins a new one.
    known = max(0, len(word) - len(event.symbol))
    return [choice[known:] for choice in choices if choice.startswith(word)]


def _choices(notebook: Notebook, command: click.Command, typed: list[str], word: str) -> list[str]:
    last = typed[-1] if typed else ""
    if word.startswith("-"):
        options = (p for p in command.params if isinstance(p, click.Option) and not p.hidden)
        return [name for p in options for name in (*p.opts, *p.secondary_opts) if name[1] == "-"]
    with contextlib.suppress(ClusterError, asyncio.TimeoutError):
        if last in ("--session", "-s", "--name") or last in ("attach", "down"):
            return starting.live_names()
        if last == "up":
            return profiles.names()
        if last == "--node" or command.name in ("kill", "restart", "shell"):
            return run_blocking(asyncio.wait_for(_nodes(notebook, typed), _PATIENCE_SECONDS))
    return []


async def _nodes(notebook: Notebook, typed: list[str]) -> list[str]:
    named = (name for flag, name in itertools.pairwise(typed) if flag in ("--session", "-s"))
    session = await notebook.session(next(named, None))
    return [node.node for node in (await session._connection.snapshot()).nodes]
