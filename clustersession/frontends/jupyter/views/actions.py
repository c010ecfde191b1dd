"""What a page's buttons do. None of them waits: the page watches it happen."""

import time
from pathlib import Path

from clustersession.api import starting
from clustersession.client.connection import Connection
from clustersession.frontends.jupyter.views import forms
from clustersession.frontends.jupyter.views.messages import Act, Start, Target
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


async def act(wish: Act) -> None:
    _refuse_if_late(wish.clicked)
    await connect(wish.session).submit(_command(wish.verb, wish.subject))


async def start(wish: Start, folder: Path) -> Target:
    _refuse_if_late(wish.clicked)
    provider, arguments = forms.read(wish.choice, wish.fields, folder)
    if (name := arguments["name"]) in starting.live_names():
        raise forms.FieldError(f"Session {name!r} is running; choose another name.", "name")
    session = await starting.start(provider, **arguments, wait=False)
    return Target(name, session._connection.folder.record().id)


def _refuse_if_late(clicked: float) -> None:
    if (late := time.time() - clicked) > LATE_SECONDS:
        raise BadInput(f"That click arrived {length_in_words(late)} late, so nothing was done.")


def _command(verb: str, subject: str) -> Command:
    if verb in ("kill", "restart", "stop"):
        return Stop() if verb == "stop" else Kill(subject) if verb == "kill" else Restart(subject)
    if not subject.isdecimal():
        raise BadInput(f"{subject!r} is not a whole number.")
    if verb in ("pause", "resume"):
        return Pause(int(subject), paused=verb == "pause")
    return Scale(int(subject)) if verb == "scale" else Cancel(int(subject))
