"""One page's connection. It runs on the client's own loop, so it works while a cell is busy."""

import asyncio
import functools
import itertools
import logging
import os
import shlex
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from pathlib import Path
from typing import Any

from clustersession.client import background_loop, prompts
from clustersession.client.connection import Connection
from clustersession.client.offers import offers_of
from clustersession.frontends.jupyter.views import actions, curves, feeds, forms, job_actions
from clustersession.frontends.jupyter.views.messages import (
    Action,
    AskOffers,
    AskRunForm,
    Debug,
    FromPage,
    ListedSession,
    Listing,
    LoginPrompt,
    Outcome,
    RecordProfile,
    Reply,
    Request,
    RunScript,
    Send,
    ServerTime,
    Start,
    Subscription,
    Target,
    ToPage,
    Unavailable,
)
from clustersession.history import sessions as stored
from clustersession.host.tasks import TaskOwner
from clustersession.model.errors import ClusterError
from clustersession.protocol import codec

_Feed = Callable[[Connection, str, Any, Send], Awaitable[None]]
_Work = Callable[[], Coroutine[Any, Any, None]]
_ENDED_SESSIONS = 20
_RETRY_SECONDS = 2.0
_log = logging.getLogger(__name__)


class PageConnection:
    """`receive` and `close` can be called from any thread, and `send` is called from ours."""

    def __init__(self, send: Callable[[str], object], folder: Path) -> None:
        self._write, self._folder, self._loop = send, folder, background_loop.loop()
        self._feeds: dict[Hashable, asyncio.Task[None]] = {}
        self._tasks = TaskOwner()
        self._questions: dict[int, asyncio.Future[str | None]] = {}
        self._numbers = itertools.count(1)

    def receive(self, data: object) -> None:
        """Raises ProtocolError if the data is not one of a page's messages."""
        self._loop.call_soon_threadsafe(self._handle, codec.decode(FromPage, data))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._close)

    def _send(self, message: ToPage) -> None:
        self._write(codec.to_json(message, []))

    def _handle(self, message: FromPage) -> None:
        prompts.asker.set(self._ask)
        match message:
            case Subscription():
                self._set_feeds(self._feeds_for(message))
            case Reply(id, text) if id in self._questions:
                self._questions.pop(id).set_result(text)
            case _ if isinstance(message, Request):
                self._tasks.start(self._perform(message))

    def _close(self) -> None:
        """Actions that are under way go on to their end."""
        self._set_feeds({})
        while self._questions:
            self._questions.popitem()[1].cancel()

    def _feeds_for(self, subscription: Subscription) -> dict[Hashable, _Work]:
        wanted: dict[Hashable, _Work] = {"heartbeat": self._heartbeat}
        if subscription.listing:
            wanted["listing"] = self._list
        parts: list[tuple[_Feed, object]] = [(feeds.feed_overview, subscription.job)]
        parts += [(curves.feed_curves, subscription.curves)] if subscription.curves else []
        parts += [(feeds.feed_logs, subscription.logs)] if subscription.logs else []
        for feed, detail in parts if subscription.session else ():
            wanted[subscription.session, feed, detail] = functools.partial(
                self._feed, feed, subscription.session, detail
            )
        return wanted

    def _set_feeds(self, wanted: dict[Hashable, _Work]) -> None:
        for key in self._feeds.keys() - wanted.keys():
            self._feeds.pop(key).cancel()
        for key, work in wanted.items():
            if key not in self._feeds:
                self._feeds[key] = self._tasks.start(work())

    async def _heartbeat(self) -> None:
        roots = tuple({os.path.join(each, "") for each in (self._folder, self._folder.resolve())})
        while True:
            self._send(ServerTime(time.time(), roots))
            await asyncio.sleep(1)

    async def _list(self) -> None:
        last = None
        while True:
            listing = await asyncio.to_thread(_listing, self._folder)
            if listing != last:
                self._send(last := listing)
            await asyncio.sleep(1)

    async def _feed(self, feed: _Feed, session: Any, detail: object) -> None:
        while True:
            try:
                return await feed(actions.connect(session), session.id, detail, self._send)
            except actions.UnknownSession as error:
                return self._send(Unavailable(session.id, str(error), unknown=True))
            except Exception as error:
                self._send(Unavailable(session.id, _error_message(error), unknown=False))
            await asyncio.sleep(_RETRY_SECONDS)

    async def _perform(self, request: Request) -> None:
        try:
            outcome = await _outcome_of(request, self._folder)
        except Exception as error:
            outcome = Outcome(request.id, _error_message(error), getattr(error, "field", None))
        self._send(outcome)

    async def _ask(self, prompt: str) -> str | None:
        number = next(self._numbers)
        self._questions[number] = self._loop.create_future()
        self._send(LoginPrompt(number, prompt))
        try:
            return await self._questions[number]
        finally:
            self._questions.pop(number, None)


async def _outcome_of(request: Request, folder: Path) -> Outcome:
    match request:
        case Start():
            return Outcome(request.id, started=await actions.start(request, folder))
        case AskOffers():
            provider = forms.provider_of(request.choice, request.fields, folder)
            return Outcome(request.id, offers=tuple(await offers_of(provider)))
        case AskRunForm():
            return Outcome(request.id, fields=await job_actions.form(request, folder))
        case RunScript():
            return Outcome(request.id, job=await job_actions.run(request, folder))
        case RecordProfile():
            return Outcome(request.id, profile=await job_actions.profile(request))
        case Debug():
            await job_actions.debug(request)
        case Action():
            await actions.act(request)
    return Outcome(request.id)


def _listing(folder: Path) -> Listing:
    """Reads only the sessions' folders, so that it starts no controller and no login."""
    found, problems = [], []
    for each in stored.newest_of_each_name():
        try:
            record = each.record()
        except ClusterError as error:
            problems.append(str(error))
            continue
        target = Target(record.spec.name, record.id)
        found.append(
            (record.created, ListedSession(target, record.spec.provider, not each.has_ended))
        )
    found.sort(key=lambda pair: (not pair[1].live, -pair[0]))
    shown = sum(listed.live for _, listed in found) + _ENDED_SESSIONS
    choices, problem = forms.choices(folder)
    program = shlex.join([sys.executable, "-m", "clustersession"])
    sessions = tuple(listed for _, listed in found[:shown])
    return Listing(sessions, choices, problem or next(iter(problems), None), program)


def _error_message(error: Exception) -> str:
    if isinstance(error, ClusterError):
        return str(error)
    _log.error("A page's request failed.", exc_info=error)
    return f"An unexpected error, with its traceback in the log: {error!r}"
