"""What a page's buttons do. The page watches it happen, and only a start is waited for."""

import time
from pathlib import Path

from clustersession.api import starting
from clustersession.api.session import AsyncSession
from clustersession.api.waits import wait_until_stopped
from clustersession.client.connection import Connection
from clustersession.client.waiting import Wait
from clustersession.frontends.jupyter.views import forms
from clustersession.frontends.jupyter.views.messages import Action, Start, Target
from clustersession.history import sessions as stored
from clustersession.model.commands import Cancel, Command, Kill, Pause, Restart, Scale, Stop
from clustersession.model.errors import BadInput, ClusterError
from clustersession.model.words import length_in_words
from clustersession.protocol.requests import Watch

LATE_SECONDS = 5.0
_FIRST_NODE_SECONDS = 60.0
_QUEUE_SECONDS = 5.0


class UnknownSession(BadInput):
    pass


def connect(session: Target) -> Connection:
    if folder := stored.with_id(session.name, session.id):
        return Connection(folder)
    raise UnknownSession(f"Session {session.name!r} is not stored here.")


async def act(request: Action) -> None:
    refuse_if_late(request.clicked)
    connection = connect(request.session)
    if request.verb == "resume":  # It also lets ranks go on that are at a breakpoint.
        await (await AsyncSession(connection).job(whole_number(request.subject))).resume()
    else:
        await connection.submit(_command(request.verb, request.subject))


async def start(request: Start, folder: Path) -> Target:
    refuse_if_late(request.clicked)
    provider, arguments = forms.read(request.choice, request.fields, folder)
    if (name := arguments["name"]) in starting.live_names():
        raise forms.FieldError(f"Session {name!r} is running; choose another name.", "name")
    try:
        session = await starting.start(provider, **arguments, wait=False)
        await _first_node(session._connection)
    except ClusterError as error:
        raise forms.failure(str(error), request.choice, request.fields) from None
    return Target(name, session._connection.folder.record().id)


async def _first_node(connection: Connection) -> None:
    """The form stays until a node works, so that a mistake is shown where it can be mended.

    A node that has to queue or to boot would keep it for too long.
    """
    began, watch = time.monotonic(), Watch()
    while (waited := time.monotonic() - began) < _FIRST_NODE_SECONDS:
        snapshot = await connection.snapshot(watch)
        if snapshot.state in ("stopping", "stopped"):
            await wait_until_stopped(connection, Wait("the session to stop", None))
            raise ClusterError(snapshot.problem or "The session was stopped while it started.")
        queues = any(node.state == "requested" and node.detail for node in snapshot.nodes)
        if snapshot.state != "starting" or (queues and waited > _QUEUE_SECONDS):
            return
        watch = Watch(snapshot.version, seconds=1)


def refuse_if_late(clicked: float) -> None:
    if (late := time.time() - clicked) > LATE_SECONDS:
        raise BadInput(f"That click arrived {length_in_words(late)} late, so nothing was done.")


def _command(verb: str, subject: str) -> Command:
    match verb:
        case "stop":
            return Stop()
        case "kill":
            return Kill(subject)
        case "restart":
            return Restart(subject)
        case "scale":
            return Scale(whole_number(subject))
        case "cancel":
            return Cancel(whole_number(subject))
    return Pause(whole_number(subject), paused=True)


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise BadInput(f"{text!r} is not a whole number.")
    return int(text)
