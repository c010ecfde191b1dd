"""Connects this process to a session's Ray.

It does so as Ray's client. A real driver would end this process, kernel and all, with its node.
"""

import asyncio
import contextlib
import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from clustersession.client.background_loop import loop, on_callers_thread
from clustersession.client.connection import Connection
from clustersession.client.runtimes import JobRequest
from clustersession.client.waiting import Wait
from clustersession.history.sessions import SessionFolder
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import BadInput, ClusterError, Overtaken
from clustersession.model.snapshot import Snapshot
from clustersession.protocol.requests import OpenTunnel
from clustersession.runtimes.ray.messages import (
    SETTINGS,
    TOKEN_FILE,
    RayToken,
    RayView,
    ReadRayToken,
    StartRay,
)
from clustersession.transport.serving import Caller, splice


@dataclass
class _Connected:
    cluster: tuple[Path, str] | None = None  # the session's folder, and the head's address
    options: dict[str, Any] | None = None
    context: Any = None


_connected = _Connected()
_tunnels: dict[tuple[Path, str], asyncio.Server] = {}


def check_job(job: JobRequest) -> None:
    if job.python:
        raise BadInput("A driver needs its Ray's own Python; give python= to start() instead.")


def view_in(snapshot: Snapshot) -> RayView | None:
    view = snapshot.details.get(RayView.runtime)
    return view if isinstance(view, RayView) else None


async def bring_up(connection: Connection, folder: str, wait: Wait) -> RayView:
    await wait.submit(connection, StartRay(folder))

    def obstacle(snapshot: Snapshot) -> str | None:
        if (ray := view_in(snapshot)) is None:
            raise Overtaken(f"The Ray of session {snapshot.name!r} was stopped while it started.")
        if ray.state == "failed":
            raise ClusterError(ray.reason)
        return ray.reason or (None if ray.client_port is not None else "")

    ray = view_in(await wait.until(connection, obstacle))
    assert ray is not None
    return ray


async def connect(connection: Connection, view: RayView, options: dict[str, Any]) -> Any:
    if not view.client_port:
        raise ClusterError(f"{view.head} lacks Ray's client; install 'ray[client]' on the nodes.")
    token = await token_file(connection)
    port = await forward(connection, "client") if connection.spec.remote else view.client_port
    cluster = (connection.folder.path, view.address)
    return await on_callers_thread(lambda: _init(cluster, port, token, options))


async def disconnect(connection: Connection) -> None:
    """Call it before the session stops, or Ray's client would try to connect again."""
    if _connected.cluster and _connected.cluster[0] == connection.folder.path:
        _connected.cluster = None
        os.environ.pop("RAY_ADDRESS", None)
        await asyncio.to_thread(sys.modules["ray"].shutdown)


async def token_file(connection: Connection) -> Path:
    folder: SessionFolder = connection.folder
    reply: RayToken = await connection.read(ReadRayToken())
    return folder.keep_secret(TOKEN_FILE, reply.token)


async def forward(connection: Connection, service: Literal["client", "dashboard"]) -> int:
    """A port on this machine that leads to that service of the head, while this process lives."""

    async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with contextlib.closing(sink), log_and_ignore(ClusterError, OSError):
            async with Connection(connection.folder).stream(OpenTunnel("ray", service)) as (
                far,
                to_far,
            ):
                await splice(Caller(source, sink), far, to_far.write)

    key = (connection.folder.path, service)
    if key not in _tunnels:  # on our own loop, since the caller's may be blocked by a call to Ray
        opening = asyncio.run_coroutine_threadsafe(asyncio.start_server(carry, "127.0.0.1"), loop())
        _tunnels[key] = await asyncio.wrap_future(opening)
    port: int = _tunnels[key].sockets[0].getsockname()[1]
    return port


def _init(cluster: tuple[Path, str], port: int, token: Path, options: dict[str, Any]) -> Any:
    os.environ.update(SETTINGS)  # read on import
    import ray
    from ray.util.client import ray as client

    is_same = _connected.cluster == cluster and options in ({}, _connected.options)
    if is_same and client.is_connected():
        return _connected.context
    if _connected.cluster is None and ray.is_initialized():
        raise BadInput("This process is connected to another Ray; call ray.shutdown() first.")
    ray.shutdown()
    # With the address, a later ray.init() here cannot start a Ray of its own.
    os.environ.update(RAY_AUTH_TOKEN_PATH=str(token), RAY_ADDRESS=f"ray://127.0.0.1:{port}")
    for name in ("ray.client_builder", "ray.util.client.logsclient"):
        logging.getLogger(name).addFilter(_is_news)
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()
    try:
        _connected.context = ray.init(os.environ["RAY_ADDRESS"], **options)
    except (ConnectionError, RuntimeError) as error:
        raise ClusterError(f"Cannot connect to the session's Ray: {error}") from None
    _connected.cluster, _connected.options = cluster, options
    return _connected.context


def _is_news(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(("SIGTERM handler is not", "Passing the following"))
