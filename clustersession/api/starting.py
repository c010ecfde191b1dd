"""Starts sessions, and finds them again."""

import asyncio
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from clustersession.api.session import AsyncSession
from clustersession.api.specs import session_spec, with_given
from clustersession.api.waits import wait_until_ready, wait_until_stopped
from clustersession.client import profiles
from clustersession.client.connection import Connection
from clustersession.client.latest import first_look
from clustersession.client.waiting import Wait
from clustersession.history import sessions as stored
from clustersession.host.processes import require_linux
from clustersession.model import checks
from clustersession.model.commands import Stop
from clustersession.model.debug import log_and_ignore
from clustersession.model.durations import Duration
from clustersession.model.errors import BadInput, ClusterError, Timeout
from clustersession.model.specs import Capacity, SessionSpec
from clustersession.model.words import counted, suggestion
from clustersession.protocol.requests import Doctor
from clustersession.providers import DEFAULT_PROVIDER, ProviderSpec, find_provider

_UNDO_SECONDS = 20.0  # for the controller to hear that a start is given up
_log = logging.getLogger("clustersession")


async def start(
    provider: ProviderSpec | str | None = None,
    *,
    nodes: int | None = None,
    spares: int | None = None,
    ranks_per_node: int | None = None,
    name: str | None = None,
    python: checks.PathLike | None = None,
    setup: str | Sequence[str] | None = None,
    wrapper: Sequence[str] | None = None,
    env: Mapping[str, object] | None = None,
    workdir: checks.PathLike | None = None,
    network: str | None = None,
    sync_limit: int | str | None = None,
    idle_timeout: Duration | None = None,
    auto_replace: bool | None = None,
    warm: bool | None = None,
    takeover: bool = False,
    wait: bool = True,
    timeout: Duration | None = None,
) -> AsyncSession:
    """Start a session and wait for its nodes, or attach to the live one of that name.

    What is not given comes from the profile, if `provider` names one. If the start fails, times out
    or is interrupted, the session is stopped.

    Args:
        provider: What gets the nodes, such as `Slurm(gpus=4)`, or the name of a profile. The
            default is `Local()`.
        nodes: How many nodes to get: 1 by default, and at most 10,000.
        spares: How many more to hold ready, to take over at once from a node that is lost, or when
            the session grows. They cost as much as any node.
        ranks_per_node: By default one for each GPU, or else one. At most 1,024.
        name: The session's name, which is random by default. A live session of that name is
            attached to, and not rescaled.
        python: The nodes' interpreter. By default it is the `python3` that `setup`, `wrapper` or
            a pod's image brings; otherwise this interpreter if the node has its path, and else the
            node's `python3`.
        setup: Commands for `bash -l` that run first on each node, such as "conda activate ml".
        wrapper: A command that each node runs inside, such as `["apptainer", "exec", "IMAGE"]`.
        env: Environment variables for the ranks.
        workdir: The folder where ranks run. By default it is the one where `run` is called.
        network: The interface or subnet for the ranks' traffic, such as "ib0" or "10.1.0.0/16".
        sync_limit: The most of the working folder to copy to nodes that do not share it, such as
            "2G". The default is 512 MiB.
        idle_timeout: Stop the session after this long without work, or "never". The default is an
            hour on Slurm, Kubernetes and EC2, and never elsewhere.
        auto_replace: Whether to replace nodes that die by themselves. It is on by default.
        warm: Whether each node keeps a process with torch imported, to fork ranks from. It is on by
            default.
        takeover: Move a live session's controller here, from another host that shares this home.
        wait: Whether to wait until the nodes are ready.
        timeout: How long to wait before `Timeout` is raised. By default there is no limit.

    Returns:
        The session. As a context manager it stops at the block's end, if this call created it.

    Raises:
        BadInput: An argument is wrong, or a live session of that name has other settings.
    """
    given = {key: value for key, value in locals().items() if key in profiles.SESSION_KEYS}
    require_linux()
    chosen, profile = _provider(provider)
    spec = session_spec(chosen, name, with_given(profile, given))
    waiting = Wait(f"session {spec.name!r}", timeout)
    if takeover and (last := stored.newest(spec.name)):
        await waiting.ask(Connection(last).take_over())
    connection, created = await _create_or_find(spec, chosen, waiting)
    session = AsyncSession(connection, created)
    try:
        snapshot = await waiting.ask(connection.snapshot())
        if wait and (created or snapshot.state == "starting"):
            await wait_until_ready(connection, waiting, None)
        if wait and created and spec.remote:
            await _warn_of_problems(connection, waiting)
    except BaseException as error:
        await undo_start(session, error)
        raise
    return session


async def undo_start(session: AsyncSession, cause: BaseException) -> None:
    """Stop a session that this process has just made, and that its user has not been given."""
    connection = session._connection
    if not session._created or connection.folder.is_abandoned:
        return
    with log_and_ignore(OSError):  # first, so that a second interrupt cannot save the session
        connection.folder.abandon()
    if not isinstance(cause, Exception):
        _log.warning("The start was interrupted, so session %r is being stopped.", session.name)
    try:
        await Wait(f"session {session.name!r} to stop", _UNDO_SECONDS).submit(connection, Stop())
        await wait_until_stopped(connection, Wait(f"session {session.name!r} to stop", None))
    except ClusterError as error:
        _log.warning("Session %r stops as soon as its controller can: %s", session.name, error)


async def _warn_of_problems(connection: Connection, wait: Wait) -> None:
    with log_and_ignore(Timeout):  # the nodes are ready, which is what was waited for
        for report in (await wait.ask(connection.read(Doctor(record=True)))).reports:
            for problem in report.problems:
                _log.warning(problem)


async def attach(
    name: str | None = None, *, takeover: bool = False, timeout: Duration | None = None
) -> AsyncSession:
    """Return the newest session of a name. One that has ended opens read-only.

    Args:
        name: By default the only live session or, if there is none, the last one.
        takeover: Move its controller here, from another host that shares this home.
        timeout: How long to wait for its controller before `Timeout` is raised. By default that
            is raised after a minute of silence.
    """
    connection = Connection(_default() if name is None else _named(checks.session_name(name)))
    waiting = Wait(f"session {connection.name!r}", timeout)
    if takeover:
        await waiting.ask(connection.take_over())
    await waiting.ask(connection.snapshot())
    return AsyncSession(connection)


async def sessions() -> list[AsyncSession]:
    """Return the newest session of each name, live or ended."""
    found = [AsyncSession(Connection(folder)) for folder in stored.newest_of_each_name()]
    await asyncio.gather(*(first_look(session._connection) for session in found))
    return found


def live_names() -> list[str]:
    folders = stored.newest_of_each_name()
    return [folder.record().spec.name for folder in folders if not folder.has_ended]


def _provider(provider: Any) -> tuple[ProviderSpec, dict[str, Any]]:
    if provider is None:
        return find_provider(DEFAULT_PROVIDER)(), {}
    if isinstance(provider, str):
        return profiles.resolve(provider, {})
    if isinstance(provider, type) or not dataclasses.is_dataclass(provider):
        raise BadInput(f"The first argument must be a provider, such as Local(), not {provider!r}.")
    chosen: Any = provider
    find_provider(chosen.name)
    spec: ProviderSpec = chosen
    return spec, {}


async def _create_or_find(
    spec: SessionSpec, provider: ProviderSpec, wait: Wait
) -> tuple[Connection, bool]:
    while True:
        last = stored.newest(spec.name)
        if last and not last.has_ended:
            connection = Connection(last)
            if (await wait.ask(connection.snapshot())).state not in ("stopping", "stopped"):
                _check_same(last.record().spec, spec)
                return connection, False
            await wait_until_stopped(connection, wait)
        if folder := stored.create(spec, checked_capacity(spec, provider), after=last):
            return Connection(folder), True


def checked_capacity(spec: SessionSpec, provider: ProviderSpec) -> Capacity | None:
    capacity = provider.capacity(spec)
    if capacity and spec.nodes > capacity.nodes:
        raise BadInput(f"Cannot have {counted(spec.nodes, 'node')}: {capacity.reason}.")
    if capacity and spec.nodes + spec.spares > capacity.nodes:
        asked = f"{counted(spec.nodes, 'node')} and {counted(spec.spares, 'spare')}"
        raise BadInput(f"Cannot have {asked}: {capacity.reason}.")
    return capacity


def _check_same(live: SessionSpec, asked: SessionSpec) -> None:
    for field in dataclasses.fields(SessionSpec):
        theirs, ours = getattr(live, field.name), getattr(asked, field.name)
        if field.name == "ranks_per_node" and ours is None:
            continue
        if field.name not in ("nodes", "origin", "python_given") and theirs != ours:
            # Values of `env` can be secrets.
            values = "" if field.name == "env" else f" ({theirs!r}, not {ours!r})"
            raise BadInput(
                f"Session {live.name!r} is running with another {field.name}{values}; "
                "attach to it, stop it first, or choose another name."
            )


def _named(name: str) -> stored.SessionFolder:
    if folder := stored.newest(name):
        return folder
    names = (folder.record().spec.name for folder in stored.newest_of_each_name())
    raise BadInput(f"There is no session {name!r}{suggestion(name, names)}")


def _default() -> stored.SessionFolder:
    live = live_names()
    if len(live) > 1:
        raise BadInput(f"Several sessions are live ({', '.join(live)}); name one of them.")
    if live:
        return _named(live[0])
    if folders := stored.newest_of_each_name():
        return max(folders, key=lambda folder: folder.record().created)
    raise BadInput("There is no session yet; start one first.")
