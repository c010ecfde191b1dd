"""`up`: start a session. Its flags for providers come from what the providers declare."""

import asyncio
import functools
from collections.abc import Callable, Mapping
from typing import Any

import click

from clustersession.api import starting
from clustersession.api.specs import with_given
from clustersession.client import profiles
from clustersession.frontends.cli.common import (
    env_option,
    json_option,
    timeout_option,
    variables,
    wait_option,
)
from clustersession.frontends.cli.frontend import frontend
from clustersession.frontends.cli.provider_flags import ProviderFlags
from clustersession.frontends.verbs import Verb, verb
from clustersession.frontends.verbs.sessions import show_status
from clustersession.providers import DEFAULT_PROVIDER, all_providers
from clustersession.providers.options import split_words


@functools.cache
def _flags(command: Verb) -> ProviderFlags:
    return ProviderFlags(all_providers(), command)


@verb(extensible=True, more_options=lambda command: _flags(command).click_options())
@click.argument("provider", metavar="[PROFILE|PROVIDER]", required=False)
@click.option("--name", "-s", "--session", default="default", show_default=True)
@click.option("--nodes", "-n", "--nnodes", type=int, help="Default: 1.")
@click.option("--spares", type=int, help="More nodes, held ready to take over. Default: 0.")
@click.option("--ranks-per-node", "--nproc-per-node", type=int, help="Default: one a GPU, else 1.")
@click.option("--network", help="The interface or subnet for the ranks' traffic.")
@click.option("--sync-limit", metavar="SIZE", help="The most of the workdir to copy to nodes.")
@click.option("--python", help="The nodes' interpreter.")
@click.option("--setup", help="Shell commands that come first, such as 'conda activate ml'.")
@click.option("--wrapper", help="A command that each node runs inside.")
@click.option("--workdir", help="Where ranks run. Default: where `run` is called.")
@click.option(
    "--idle-timeout", metavar="TIME", help="Stop after this long without a job or a cell."
)
@click.option("--auto-replace/--no-auto-replace", default=None, help="Renew nodes that die.")
@click.option("--warm/--no-warm", default=None, help="Keep torch imported on each node.")
@env_option
@wait_option
@timeout_option
@json_option
async def up(
    provider: str | None,
    as_json: bool,
    extensions: list[Callable[..., Any]],
    **given: Any,
) -> None:
    """Start a session, or attach to the live one of that name.

    The argument is a profile in clustersession.toml, or a provider. Each provider's options are
    marked with its name.
    """
    flags = _flags(up)
    settings = flags.take_given(given)
    given["env"] = variables(given["env"])
    given["wrapper"] = split_words(given["wrapper"] or "") or None
    provider = provider or _implied_provider(flags, settings)
    chosen, arguments = profiles.resolve(provider, flags.typed(settings))
    session = await starting.start(chosen, **with_given(arguments, given))
    try:
        frontend.get().set_result(session)
        for extension in extensions:
            await extension(session, given["timeout"])
        await show_status(session, as_json)
    except asyncio.CancelledError as interrupt:
        await starting.undo_start(session, interrupt)
        raise


def _implied_provider(flags: ProviderFlags, given: Mapping[str, Any]) -> str:
    """One that a flag selects. If there are several, one that has all of the flags."""
    selected = [
        provider
        for key in given
        for provider, option in flags.options(key).items()
        if option.info.selects
    ]
    fitting = [name for name in selected if all(name in flags.options(key) for key in given)]
    return next(iter(fitting or selected), DEFAULT_PROVIDER)
