"""Tab completion for the magics."""

import asyncio
import itertools
import re
from pathlib import Path
from typing import Any

import click
from IPython.core.completer import (
    CompletionContext,
    SimpleCompletion,
    SimpleMatcherResult,
    context_matcher,
)

from clustersession.api import starting
from clustersession.client import profiles
from clustersession.client.background_loop import run_blocking
from clustersession.frontends.jupyter.notebook import Notebook
from clustersession.frontends.verbs import VerbGroup
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.providers import provider_names

_MAGIC = re.compile(r"\s*(\w+\s*=\s*)?(?P<cell>%)?%cluster\s+(?P<rest>.*)")
_TIMEOUT_SECONDS = 1.0


def matcher(notebook: Notebook, verbs: VerbGroup, cell: click.Command) -> Any:
    def match(context: CompletionContext) -> SimpleMatcherResult:
        found = _MAGIC.fullmatch(context.text_until_cursor)
        if not found:
            return {"completions": []}
        *typed, word = re.split(r"[\s=]+", found["rest"])
        command = cell if found["cell"] else verbs.get_command(None, "".join(typed[:1]))
        choices = _choices(notebook, command, typed, word) if command else verbs.list_commands()
        # IPython's own word can be shorter than ours: to it, a dash begins a new one.
        known = max(0, len(word) - len(context.token))
        fitting = [SimpleCompletion(each[known:]) for each in choices if each.startswith(word)]
        return {"completions": fitting, "suppress": bool(fitting)}

    return context_matcher(identifier="clustersession", priority=100)(match)


def _choices(notebook: Notebook, command: click.Command, typed: list[str], word: str) -> list[str]:
    last = typed[-1] if typed else ""
    if word.startswith("-"):
        parameters = command.get_params(click.Context(command))
        options = (p for p in parameters if isinstance(p, click.Option) and not p.hidden)
        return [name for p in options for name in (*p.opts, *p.secondary_opts) if name[1] == "-"]
    with log_and_ignore(ClusterError, asyncio.TimeoutError):
        if last in ("--session", "-s", "--name") or last in ("attach", "down"):
            return starting.live_names()
        if last == "up":
            return [*profiles.own_names(Path.cwd()), *provider_names()]
        if last == "--node" or command.name in ("kill", "restart", "shell"):
            return run_blocking(asyncio.wait_for(_nodes(notebook, typed), _TIMEOUT_SECONDS))
    return []


async def _nodes(notebook: Notebook, typed: list[str]) -> list[str]:
    named = (name for flag, name in itertools.pairwise(typed) if flag in ("--session", "-s"))
    session = await notebook.session(next(named, None))
    return [node.node for node in (await session._connection.snapshot()).nodes]
