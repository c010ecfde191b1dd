"""`gc`: remove what sessions have left behind. Each provider's `cleaner` finds it."""

import asyncio
import functools
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import click

from clustersession.api.session import AsyncSession
from clustersession.client.background_loop import run_blocking
from clustersession.client.connection import Connection
from clustersession.frontends.cli import render
from clustersession.frontends.cli.common import is_confirmed, json_option, print_json
from clustersession.frontends.cli.console import PlainTextConsole
from clustersession.frontends.cli.provider_flags import ProviderFlags
from clustersession.frontends.verbs import Verb, verb
from clustersession.history import sessions as stored
from clustersession.host.folders import runtime_folder
from clustersession.model.durations import seconds
from clustersession.model.errors import BadInput, ClusterError
from clustersession.model.words import counted
from clustersession.providers import all_providers
from clustersession.providers.options import options_of
from clustersession.providers.resources import Cleaner, Resource, StoredSession, this_owner

_PAUSE_SECONDS = 3.0
_IN_USE, _FOREIGN = "its session is live", "another's; see --everyone"
_DEAD = "its controller is dead; `status` would revive it"


@dataclass(frozen=True)
class _Finding:
    provider: str
    cleaner: Cleaner
    resource: Resource
    standing: str

    @property
    def kept(self) -> bool:
        return self.standing in (_IN_USE, _FOREIGN)


def _cleaner_classes() -> dict[str, type[Cleaner]]:
    specs = all_providers().items()
    return {name: cleaner for name, spec in specs if (cleaner := getattr(spec, "cleaner", None))}


@functools.cache
def _flags(command: Verb) -> ProviderFlags:
    return ProviderFlags(_cleaner_classes(), command)


@verb(only="terminal", more_options=lambda command: _flags(command).click_options())
@click.argument("providers", metavar="[PROVIDER]...", nargs=-1)
@click.option("--everyone", is_flag=True, help="Also remove what other users or machines started.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--timeout", metavar="TIME", default="10m", help="For all to go. Default: 10m.")
@json_option
def gc(
    providers: tuple[str, ...], everyone: bool, yes: bool, timeout: str, as_json: bool, **flags: Any
) -> None:
    """List what sessions own at the providers, and remove what no live session uses.

    Naming a provider, or giving one of its options, leaves the others alone. With --json, nothing
    is removed without --yes.
    """
    limit = seconds(timeout, "--timeout")
    cleaners = _chosen_cleaners(providers, _flags(gc).take_given(flags))
    findings, failures = run_blocking(_search(cleaners, everyone, providers))
    _show(findings, as_json)
    if not (findings or failures or as_json):
        click.echo("Nothing with our tags was found.")
    unused = [finding for finding in findings if not finding.kept]
    if unused and (yes or (not as_json and _user_agrees(len(unused)))):
        dead = {finding.resource.session_id for finding in unused if finding.standing == _DEAD}
        failures += run_blocking(_stop(dead, limit))
        failures += run_blocking(_remove(unused, limit))
    if failures:
        raise ClusterError("\n".join(failures))


def _chosen_cleaners(named: tuple[str, ...], given: Mapping[str, Any]) -> dict[str, Cleaner]:
    classes, flags = _cleaner_classes(), _flags(gc)
    if unknown := next((name for name in named if name not in classes), None):
        raise BadInput(f"gc has nothing to look for at {unknown!r}; it has: {', '.join(classes)}.")
    # A flag such as --region narrows the search, so it must not be dropped in silence.
    for key in given:
        if named and not flags.options(key).keys() & set(named):
            raise BadInput(f"{flags.name(key)} is for {' and '.join(flags.options(key))}.")
    chosen = named or [name for key in given for name in flags.options(key)] or classes
    cleaners = {}
    for name in chosen:
        typed = flags.typed({key: v for key, v in given.items() if name in flags.options(key)})
        options = options_of(classes[name])
        cleaners[name] = classes[name](**{k: options[k].parse(v) for k, v in typed.items()})
    return cleaners


def _sessions() -> list[stored.SessionFolder]:
    paths = (stored.home() / "sessions").glob("*/*")
    return [stored.SessionFolder(path) for path in paths if path.name.isdigit()]


async def _search(
    cleaners: Mapping[str, Cleaner], everyone: bool, named: tuple[str, ...]
) -> tuple[list[_Finding], list[str]]:
    """What was found, and what could not be searched. One failure does not hide the rest."""
    known = {folder.record().id: folder for folder in _sessions()}
    specs = [(folder.record().spec, folder.path) for folder in known.values()]
    findings: list[_Finding] = []
    failures: list[str] = []
    not_set_up: dict[str, str] = {}
    for name, cleaner in cleaners.items():
        own = [StoredSession(spec.settings, path) for spec, path in specs if spec.provider == name]
        try:
            resources = await cleaner.find(own, failures.append)
        except BadInput as error:
            not_set_up[name] = str(error)
        except ClusterError as error:
            failures.append(f"Cannot look at {name}: {error}")
        else:
            findings += (
                _Finding(name, cleaner, r, _standing(r, known, everyone)) for r in resources
            )
    if not_set_up.keys() == cleaners.keys():
        raise BadInput("\n".join(not_set_up.values()))
    for name, reason in not_set_up.items():
        message = f"{name} was not searched. {reason}"
        if any(spec.provider == name for spec, _ in specs):  # It may have left something.
            failures.append(message)
        elif name in named:  # Otherwise this user has never had to do with it.
            click.echo(message, err=True)
    findings.sort(key=lambda each: (each.provider, each.resource.region, each.resource.session))
    return findings, sorted(failures)


def _standing(resource: Resource, known: dict[str, stored.SessionFolder], everyone: bool) -> str:
    # A live session may be stored under another CLUSTERSESSION_HOME, so its socket is the test.
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(runtime_folder() / f"{resource.session_id}.sock")) == 0:
            return _IN_USE
    if (folder := known.get(resource.session_id)) is None:
        return "its session is unknown" if everyone or resource.owner == this_owner() else _FOREIGN
    if folder.has_ended:
        return "its session has ended"
    if (owner := folder.owner()) and not owner.is_here:
        return f"its session was run from {owner.host}" if everyone else _FOREIGN
    return _DEAD


def _show(findings: list[_Finding], as_json: bool) -> None:
    if as_json:
        print_json(
            [
                {**vars(f.resource), "provider": f.provider, "standing": f.standing, "kept": f.kept}
                for f in findings
            ]
        )
        return
    groups: dict[tuple[str, str], list[_Finding]] = {}
    for finding in findings:
        resource = finding.resource
        groups.setdefault((resource.region, resource.session_id), []).append(finding)
    for group in groups.values():
        first, what = group[0], group[0].resource
        fate = "Kept" if first.kept else "To remove"
        click.echo(f"{fate}: {what.session} in {what.region}, by {what.owner} ({first.standing})")
        rows = ((each.resource.kind, each.resource.id, each.resource.detail) for each in group)
        table = render.table(("", "", ""), rows)
        table.show_header = False
        PlainTextConsole().print(table, "")


def _user_agrees(count: int) -> bool:
    if is_confirmed(f"Remove {counted(count, 'resource')}, and all data on them?"):
        return True
    click.echo("Nothing was removed.")
    return False


async def _stop(session_ids: set[str], timeout: float) -> list[str]:
    """Otherwise the next `ls` would revive these sessions, and they would replace their nodes."""
    failures = []
    for folder in (each for each in _sessions() if each.record().id in session_ids):
        session = AsyncSession(Connection(folder))
        click.echo(f"Stopping the session {session.name}.", err=True)
        try:
            await session.stop(timeout=timeout)
        except ClusterError as error:
            failures.append(f"Cannot stop the session {session.name}: {error}")
    return failures


async def _remove(unused: list[_Finding], timeout: float) -> list[str]:
    give_up, left, has_waited = time.monotonic() + timeout, unused, False
    failures: list[str] = []
    while waiting := await _try_to_remove(left, failures):
        if failures or time.monotonic() >= give_up:
            for finding, reason in waiting:
                failures.append(f"{finding.resource.id} is still in use: {reason}. Run gc again.")
            break
        if not has_waited:
            click.echo(f"Waiting: {waiting[0][1]}.", err=True)
        left, has_waited = [finding for finding, _ in waiting], True
        await asyncio.sleep(_PAUSE_SECONDS)
    click.echo(f"Removed {counted(len(unused) - len(failures), 'resource')}.", err=True)
    return failures


async def _try_to_remove(
    findings: list[_Finding], failures: list[str]
) -> list[tuple[_Finding, str]]:
    """Returns those that cannot go yet, each with the reason."""
    waiting = []
    for finding in findings:
        try:
            if reason := await finding.cleaner.remove(finding.resource):
                waiting.append((finding, reason))
        except ClusterError as error:
            failures.append(f"Cannot remove {finding.resource.id}: {error}.")
    return waiting
