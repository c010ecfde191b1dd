"""The verb `ray`, and `up --ray`."""

import asyncio

import click
from rich.text import Text

from clustersession.api import starting
from clustersession.api.session import AsyncSession
from clustersession.client.waiting import Wait
from clustersession.frontends.cli import render
from clustersession.frontends.cli.common import json_option, session_option, show, timeout_option
from clustersession.frontends.cli.frontend import frontend
from clustersession.frontends.verbs import extends, verb
from clustersession.model.errors import ClusterError
from clustersession.model.snapshot import Snapshot
from clustersession.runtimes.ray import client as cluster
from clustersession.runtimes.ray.messages import StopRay


@verb()
@click.option(
    "--dashboard", is_flag=True, help="Forward a port of this machine to Ray's dashboard."
)
@click.option("--stop", is_flag=True, help="End Ray, and keep the nodes.")
@session_option
@timeout_option
@json_option
async def ray(
    name: str | None, dashboard: bool, stop: bool, timeout: str | None, as_json: bool
) -> None:
    """Bring Ray up on the nodes. In a notebook, connect the kernel to it too."""
    session = await starting.attach(name, timeout=timeout)
    connection = session._connection
    if stop:
        await Wait("Ray to stop", timeout).submit(connection, StopRay())
        show(None, Text("Ray is stopped."), as_json)
        return
    await _bring_up(session, timeout)
    snapshot = await connection.snapshot()
    shown = next((service for service in snapshot.services if service.title == "Ray"), None)
    text = render.service(shown) if shown else Text("Ray is stopped.")
    show(cluster.view_in(snapshot), text, as_json)
    if dashboard:
        await _forward_dashboard(session, timeout or "3m")


@extends("up")
@click.option(
    "--ray", "wanted", is_flag=True, help="Bring Ray up too, and connect a notebook's kernel."
)
async def up_with_ray(session: AsyncSession, timeout: str | None, wanted: bool) -> None:
    if wanted:
        await _bring_up(session, timeout)


async def _bring_up(session: AsyncSession, timeout: str | None) -> None:
    if frontend.get().has_terminal:
        await cluster.bring_up(session._connection, session._folder(), Wait("Ray", timeout))
    else:
        await session.ray(timeout=timeout)


async def _forward_dashboard(session: AsyncSession, timeout: str) -> None:
    def obstacle(snapshot: Snapshot) -> str | None:
        view = cluster.view_in(snapshot)
        return "It starts last, and needs 'ray[default]'." if view and not view.dashboard else None

    connection = session._connection
    if not cluster.view_in(await Wait("Ray's dashboard", timeout).until(connection, obstacle)):
        raise ClusterError("Ray was stopped before its dashboard had started.")
    port, token = (
        await cluster.forward(connection, "dashboard"),
        await cluster.token_file(connection),
    )
    click.echo(f"Ray's dashboard is at http://127.0.0.1:{port}. Its token is in {token}.", err=True)
    if frontend.get().has_terminal:
        click.echo("Ctrl-C closes that port.", err=True)
        await asyncio.Event().wait()
