"""What a page's buttons do. None of them waits: the page watches it happen."""

import time
from pathlib import Path

from clustersession.api import starting
from clustersession.client.connection import Connection
from clustersession.frontends.jupyter.views import forms
from clustersession.frontends.jupyter.views.messages import Action, Start, Target
from clustersession.history import sessions as stored
from clustersession.model.commands import Cancel, Command, Kill, Pause, Restart, Scale, Stop
from clustersession.model.errors import BadInput
from clustersession.model.words import length_in_words

LATE_SECONDS = 5.0


class UnknownSession(BadInput):
    pass


def connect(session: Target) -> Connection:
    if folder := stored.with_id(session.name, session.id):
        return Connection(folder)
    raise UnknownSession(f"Session {session.name!r} is not stored here.")


async def act(request: Action) -> None:
    _refuse_if_late(request.clicked)
    await connect(request.session).submit(_command(request.verb, request.subject))


async def start(request: Start, folder: Path) -> Target:
    _refuse_if_late(request.clicked)
    provider, arguments = forms.read(request.choice, request.fields, folder)
    if (name := arguments["name"]) in starting.live_names():
        raise forms.FieldError(f"Session {name!r} is running; choose another name.", "name")
    session = await starting.start(provider, **arguments, wait=False)
    return Target(name, session._connection.folder.record().id)


def _refuse_if_late(clicked: float) -> None:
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
            return Scale(_number(subject))
        case "cancel":
            return Cancel(_number(subject))
    return Pause(_number(subject), paused=verb == "pause")


def _number(text: str) -> int:
    if not text.isdecimal():
        raise BadInput(f"{text!r} is not a whole number.")
    return int(text)
