"""`gc`: what sessions have left in the cloud."""

import asyncio
import socket
import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import click
from rich.console import Console

from clustersession.api.session import AsyncSession
from clustersession.client.background_loop import run_blocking
from clustersession.client.connection import Connection
from clustersession.frontends.cli import render
from clustersession.frontends.cli.common import json_option, print_json
from clustersession.history import sessions as stored
from clustersession.host.folders import runtime_folder
from clustersession.model.durations import seconds
from clustersession.model.errors import BadInput, ClusterError
from clustersession.model.words import counted
from clustersession.providers import ec2
from clustersession.providers.ec2.request import VPC_FILE, this_owner

if TYPE_CHECKING:
    from clustersession.providers.ec2.api import Api
    from clustersession.providers.ec2.sweeping import CloudResource

_PAUSE_SECONDS = 3.0
_IN_USE, _FOREIGN = "its session is live", "another's; see --everyone"
_DEAD = "its controller is dead; `status` would revive it"


@dataclass(frozen=True)
class _Find:
    api: "Api"
    what: "CloudResource"
    standing: str

    @property
    def kept(self) -> bool:
        return self.standing in (_IN_USE, _FOREIGN)


@click.command()
@click.option("--region", "regions", multiple=True, help="Default: yours, and your sessions'.")
@click.option("--all-regions", is_flag=True, help="Look in every region of the account.")
@click.option("--aws-profile", metavar="NAME", help="Default: yours, and your sessions'.")
@click.option("--everyone", is_flag=True, help="Also remove what other users or machines started.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option(
    "--timeout", metavar="TIME", default="10m", help="For instances to shut down. Default: 10m."
)
@json_option
def gc(
    regions: tuple[str, ...],
    all_regions: bool,
    aws_profile: str | None,
    everyone: bool,
    yes: bool,
    timeout: str,
    as_json: bool,
) -> None:
    """List what sessions own on EC2, and remove what no live session uses.

    With --json, nothing is removed without --yes.
    """
    ec2.need_boto3()
    patience = seconds(timeout, "--timeout")
    places = _places(regions, aws_profile)
    finds, failures = run_blocking(_search(places, all_regions, everyone))
    _show(finds, as_json)
    if not (finds or failures or as_json):
        click.echo("Nothing with our tags was found.")
    doomed = [find for find in finds if not find.kept]
    if doomed and (yes or (not as_json and _is_confirmed(len(doomed)))):
        dead = {find.what.session_id for find in doomed if find.standing == _DEAD}
        failures += run_blocking(_stop(dead, patience))
        failures += run_blocking(_remove(doomed, patience))
    if failures:
        raise ClusterError("\n".join(failures))


def _places(regions: tuple[str, ...], profile: str | None) -> set[tuple[str, str | None]]:
    """Each is a region and a profile."""
    if regions:
        return {(ec2.checked("region", region), profile) for region in regions}
    # Not those of a session that made nothing, or a mistyped region would fail every later run.
    used = (each.record().spec.settings for each in _sessions() if (each.path / VPC_FILE).exists())
    places = {(settings["region"], profile or settings["aws_profile"]) for settings in used}
    if usual := ec2.default_region(profile):
        places.add((usual, profile))
    if not places:
        raise BadInput("No AWS region is set. Pass --region, or run `aws configure`.")
    return places


def _sessions() -> list[stored.SessionFolder]:
    paths = (stored.home() / "sessions").glob("*/*")
    return [stored.SessionFolder(path) for path in paths if path.name.isdigit()]


async def _search(
    places: set[tuple[str, str | None]], all_regions: bool, everyone: bool
) -> tuple[list[_Find], list[str]]:
    """A region that fails must not hide the others."""
    from clustersession.providers.ec2 import sweeping
    from clustersession.providers.ec2.api import Api

    known = {folder.record().id: folder for folder in _sessions()}
    finds: dict[str, _Find] = {}  # two profiles may be one account
    failures: list[str] = []

    async def look(region: str, profile: str | None, further: bool) -> None:
        api = Api(region, profile)
        try:
            if further:
                await asyncio.gather(
                    *(look(r, profile, False) for r in await sweeping.regions(api))
                )
                return
            for what in await sweeping.find(api):
                finds[what.id] = _Find(api, what, _standing(what, known, everyone))
        except ClusterError as error:
            failures.append(
                f"Cannot look in {region}{f' as {profile}' if profile else ''}: {error}."
            )

    if all_regions:
        places = {(region, p) for p, region in {p: region for region, p in places}.items()}
    await asyncio.gather(*(look(region, profile, all_regions) for region, profile in places))
    return sorted(finds.values(), key=lambda f: (f.what.region, f.what.session)), sorted(failures)


def _standing(what: "CloudResource", known: dict[str, stored.SessionFolder], everyone: bool) -> str:
    # By its socket, since a live session may be stored under another CLUSTERSESSION_HOME.
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(runtime_folder() / f"{what.session_id}.sock")) == 0:
            return _IN_USE
    if (folder := known.get(what.session_id)) is None:
        return "its session is unknown" if everyone or what.owner == this_owner() else _FOREIGN
    if folder.has_ended:
        return "its session has ended"
    if (owner := folder.owner()) and not owner.is_here:
        return f"its session was run from {owner.host}" if everyone else _FOREIGN
    return _DEAD


def _show(finds: list[_Find], as_json: bool) -> None:
    if as_json:
        print_json([{**vars(f.what), "standing": f.standing, "kept": f.kept} for f in finds])
        return
    groups: dict[tuple[str, str], list[_Find]] = {}
    for find in finds:
        groups.setdefault((find.what.region, find.what.session_id), []).append(find)
    for group in groups.values():
        first, what = group[0], group[0].what
        fate = "Kept" if first.kept else "To remove"
        click.echo(f"{fate}: {what.session} in {what.region}, by {what.owner} ({first.standing})")
        rows = ((find.what.kind, find.what.id, find.what.detail) for find in group)
        table = render.table(("", "", ""), rows)
        table.show_header = False
        Console().print(table, "")


def _is_confirmed(count: int) -> bool:
    click.echo(f"Remove {counted(count, 'resource')}, and all data on them? [y/N] ", nl=False)
    if sys.stdin.readline().strip().lower() in ("y", "yes"):
        return True
    click.echo("Nothing was removed.")
    return False


async def _stop(session_ids: set[str], patience: float) -> list[str]:
    """Left as they are, the next `ls` would revive them, and they would replace their nodes."""
    failures = []
    for folder in (each for each in _sessions() if each.record().id in session_ids):
        session = AsyncSession(Connection(folder))
        click.echo(f"Stopping the session {session.name}.", err=True)
        try:
            await session.stop(timeout=patience)
        except ClusterError as error:
            failures.append(f"Cannot stop the session {session.name}: {error}")
    return failures


async def _remove(doomed: list[_Find], patience: float) -> list[str]:
    from clustersession.providers.ec2 import sweeping

    give_up, failures, left = time.monotonic() + patience, [], doomed
    while left:
        trying, left = left, []
        for find in trying:
            try:
                if not await sweeping.remove(find.api, find.what):
                    left.append(find)
            except ClusterError as error:
                failures.append(f"Cannot remove {find.what.id}: {error}.")
        if left and (failures or time.monotonic() >= give_up):
            again = "It costs nothing; run gc again once its instances have shut down."
            failures += [f"{find.what.id} is still in use. {again}" for find in left]
            break
        if left and trying is doomed:
            click.echo("Waiting for the instances to shut down, to remove their groups.", err=True)
        await asyncio.sleep(_PAUSE_SECONDS * bool(left))
    click.echo(f"Removed {counted(len(doomed) - len(failures), 'resource')}.", err=True)
    return failures
