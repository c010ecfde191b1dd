"""Verbs about sessions and their nodes."""

import asyncio
from typing import Any

import click
from rich.text import Text

from clustersession.api import starting
from clustersession.api.session import AsyncSession
from clustersession.api.specs import with_given
from clustersession.client import profiles, prompts
from clustersession.client.tables import RowReader
from clustersession.frontends.cli import ray_verbs, render
from clustersession.frontends.cli.common import (
    blocking,
    env_option,
    json_option,
    session_option,
    show,
    timeout_option,
    variables,
    wait_option,
    words,
)
from clustersession.frontends.cli.fronts import front
from clustersession.model.errors import ClusterError
from clustersession.model.snapshot import Snapshot
from clustersession.protocol.requests import ReadTable

_GLANCE_SECONDS = 5.0
_SLURM_ALONE = {"partition", "account", "time", "renew", "job_id", "options"}
_SETTINGS = (
    *("hosts", "login", "config", "partition", "account", "time", "renew", "job_id"),
    *("cpus", "gpus", "memory", "options"),
    *("instance_type", "region", "image", "spot", "fallback", "max_cost", "hourly_price", "disk"),
    *("subnet", "zones", "security_groups", "ssh_from", "public_ip", "jump", "role", "aws_profile"),
)


@click.command()
@click.argument("provider", metavar="[PROFILE|PROVIDER]", required=False)
@click.option("--name", "-s", "--session", default="default", show_default=True)
@click.option("--nodes", "-n", "--nnodes", type=int, help="Default: 1.")
@click.option("--ranks-per-node", "--nproc-per-node", type=int, help="Default: one a GPU, else 1.")
@click.option("--hosts", help="For SSH: a hostlist such as n[1-4], or a host file.")
@click.option("--login", metavar="HOST", help="Run the session from this host, through SSH.")
@click.option("--config", metavar="FILE", help="An ssh_config to use in place of your own.")
@click.option("--partition", "-p", help="For Slurm.")
@click.option("--account", "-A", help="For Slurm.")
@click.option("--time", "-t", help="For Slurm: the time limit, such as 2h.")
@click.option("--renew", is_flag=True, default=None, help="Move to a new allocation in time.")
@click.option("--job-id", help="A Slurm job of yours to use.")
@click.option("--cpus", type=int, help="CPUs for each node.")
@click.option("--gpus", help="GPUs for each node.")
@click.option("--memory", help="Memory for each node, such as 64G.")
@click.option("--option", "-o", "options", multiple=True, help="For sbatch. May be repeated.")
@click.option("--instance-type", help="For EC2, such as g5.xlarge.")
@click.option("--region", help="For EC2. Default: that of your AWS settings.")
@click.option("--image", metavar="AMI", help="For EC2. Default: the newest with PyTorch.")
@click.option("--spot/--no-spot", default=None, help="For EC2: spot instances.")
@click.option("--fallback/--no-fallback", default=None, help="On-demand where spot has none.")
@click.option("--max-cost", metavar="DOLLARS", help="For EC2: checkpoint and stop at this sum.")
@click.option("--hourly-price", metavar="DOLLARS", help="For EC2: in place of AWS's price list.")
@click.option("--disk", metavar="SIZE", help="For EC2: each node's disk, such as 200G.")
@click.option("--subnet", metavar="IDS", help="For EC2. Default: those of the default VPC.")
@click.option("--zones", help="For EC2: the zones to try, in order.")
@click.option("--security-groups", metavar="IDS", help="For EC2: in place of the session's own.")
@click.option("--ssh-from", metavar="RANGES", help="For EC2: who may log in. Default: this host.")
@click.option("--public-ip/--no-public-ip", default=None, help="Default: as the subnet has it.")
@click.option("--jump", metavar="HOST", help="For EC2: reach the instances through this host.")
@click.option("--role", help="For EC2: the instances' IAM instance profile.")
@click.option("--aws-profile", metavar="NAME", help="For EC2: whose credentials to use.")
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
@click.option("--ray", is_flag=True, help="Bring Ray up too, and connect a notebook's kernel.")
@env_option
@wait_option
@timeout_option
@json_option
@blocking
async def up(provider: str | None, ray: bool, as_json: bool, **given: Any) -> None:
    """Start a session, or attach to the live one of that name.

    The argument is a profile in clustersession.toml, or local, ssh, slurm or ec2.
    """
    given["env"], given["wrapper"] = variables(given["env"]), words(given["wrapper"] or "") or None
    given["gpus"] = int(given["gpus"]) if (given["gpus"] or "").isdigit() else given["gpus"]
    settings = {key: value for key in _SETTINGS if (value := given.pop(key)) not in (None, ())}
    implied = (
        "ssh" if "hosts" in settings else "slurm" if _SLURM_ALONE & settings.keys() else "local"
    )
    implied = "ec2" if "instance_type" in settings else implied
    chosen, profile = profiles.resolve(provider or implied, settings)
    session = await starting.start(chosen, **with_given(profile, given))
    front.get().give(session)
    if ray:
        await ray_verbs.bring_up(session, given["timeout"])
    await _show(session, as_json)


@click.command()
@json_option
@blocking
async def ls(as_json: bool) -> None:
    """List the sessions."""
    prompts.asker.set(_ask_nobody)
    snapshots = await asyncio.gather(*map(_glance, await starting.sessions()))
    rows = (
        (
            s.name,
            render.state(s.state),
            s.provider,
            len(s.nodes),
            *map(render.job_line, s.jobs[-1:]),
        )
        for s in snapshots
    )
    headings = ("session", "state", "provider", "nodes", "latest job")
    show(snapshots, render.table(headings, rows), as_json)


@click.command()
@session_option
@json_option
@blocking
async def status(name: str | None, as_json: bool) -> None:
    """Show a session's nodes, jobs and ranks."""
    await _show(await starting.attach(name), as_json)


@click.command()
@session_option
@json_option
@blocking
async def events(name: str | None, as_json: bool) -> None:
    """Show a session's timeline."""
    session = await starting.attach(name)
    rows = await RowReader(session._connection, ReadTable("events")).read()
    show(rows, Text("\n").join(map(render.event, rows)), as_json)


@click.command()
@click.argument("node")
@click.option("--replace", is_flag=True, help="Ask for another node in its place.")
@session_option
@wait_option
@timeout_option
@json_option
@blocking
async def kill(name: str | None, as_json: bool, **options: Any) -> None:
    """End a node now, and release it."""
    session = await starting.attach(name)
    await session.kill(**options)
    await _show_briefly(session, as_json)


@click.command()
@click.argument("node")
@session_option
@wait_option
@timeout_option
@json_option
@blocking
async def restart(name: str | None, as_json: bool, **options: Any) -> None:
    """Give a node new processes on the same allocation."""
    session = await starting.attach(name)
    await session.restart(**options)
    await _show_briefly(session, as_json)


@click.command()
@click.argument("n", type=int)
@session_option
@wait_option
@timeout_option
@json_option
@blocking
async def scale(name: str | None, as_json: bool, **options: Any) -> None:
    """Change the number of nodes to N."""
    session = await starting.attach(name)
    await session.scale(**options)
    await _show_briefly(session, as_json)


@click.command()
@click.argument("named", metavar="[NAME]", required=False)
@session_option
@wait_option
@timeout_option
@json_option
@blocking
async def down(named: str | None, name: str | None, as_json: bool, **options: Any) -> None:
    """Stop a session and release its nodes. Its history stays."""
    session = await starting.attach(named or name)
    await session.stop(**options)
    await _show_briefly(session, as_json)


@click.command()
@click.argument("named", metavar="[NAME]", required=False)
@session_option
@json_option
@blocking
async def takeover(named: str | None, name: str | None, as_json: bool) -> None:
    """Move a session's controller here, from another host that shares this home."""
    await _show_briefly(await starting.attach(named or name, takeover=True), as_json)


async def _ask_nobody(prompt: str) -> None:
    return None


async def _glance(session: AsyncSession) -> Snapshot:
    """One that does not answer must not hide the others."""
    try:
        async with asyncio.timeout(_GLANCE_SECONDS):
            return await session._connection.snapshot()
    except (ClusterError, TimeoutError) as error:
        spec, problem = session._connection.spec, str(error) or "It does not answer."
        return Snapshot(spec.name, spec.provider, "unreachable", 0, problem=problem)


async def _show(session: AsyncSession, as_json: bool) -> None:
    snapshot = await session._connection.snapshot()
    show(snapshot, render.status(snapshot), as_json)


async def _show_briefly(session: AsyncSession, as_json: bool) -> None:
    snapshot = await session._connection.snapshot()
    show(snapshot, render.headline(snapshot), as_json)


VERBS = (up, ls, status, events, kill, restart, scale, down, takeover)
