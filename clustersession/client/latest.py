"""The latest snapshot, for the properties and reprs of objects that are used in an event loop.

These cannot await, and must not block. So a task on our background loop keeps a snapshot fresh for
as long as such an object exists, and each use of a property asks it for a newer one.
"""

import asyncio
import contextlib
import time
import weakref

from clustersession.client import background_loop, prompts
from clustersession.client.connection import Connection
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.model.snapshot import Snapshot

_UNUSED_SECONDS = 1.0  # between two looks, while no property is read
_FIRST_LOOK_SECONDS = 5.0
_REST_FACTOR = 4  # times a request's length, so that a busy reader takes little of a controller
_LEAST_REST_SECONDS = 0.02


class SnapshotFollower:
    def __init__(self, connection: Connection) -> None:
        self._followed = weakref.ref(connection)
        self._own = Connection(connection.folder)  # the other's sockets are in use on its thread
        self._asked = asyncio.Event()
        self._error: Exception | None = None  # of the last look
        self._before_error: Snapshot | None = None
        self._task = asyncio.run_coroutine_threadsafe(self._follow(), background_loop.loop())

    def hurry(self) -> None:
        if not self._asked.is_set():
            background_loop.loop().call_soon_threadsafe(self._asked.set)

    def take_error(self) -> Exception | None:
        """Why the last look failed, unless some call has had an answer since."""
        error, self._error = self._error, None
        return error if self._latest() is self._before_error else None

    def _latest(self) -> Snapshot | None:
        followed = self._followed()
        return followed.latest if followed else None

    async def _follow(self) -> None:
        prompts.asker.set(_leave_unanswered)
        while self._followed() and not (self._own.latest and self._own.latest.state == "stopped"):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), _UNUSED_SECONDS)
            asked, began = self._asked.is_set(), time.monotonic()
            self._asked.clear()
            await self._look(asked)
            rest = min(_REST_FACTOR * (time.monotonic() - began), _UNUSED_SECONDS)
            await asyncio.sleep(max(rest, _LEAST_REST_SECONDS))

    async def _look(self, asked: bool) -> None:
        """Unasked, it neither starts a controller nor tries again what has failed."""
        before = self._latest()
        has_failed = self._error is not None and before is self._before_error
        try:
            if not asked and (has_failed or not self._can_answer()):
                return
            snapshot, self._error = await self._own.snapshot(), None
        except Exception as error:  # the next reader raises it
            self._before_error, self._error = before, error
            return
        # A step changes no version, so only this shows that a call's answer may be the newer one.
        if (followed := self._followed()) and followed.latest is before:
            followed.remember(snapshot)

    def _can_answer(self) -> bool:
        folder = self._own.folder
        return folder.has_ended or bool((owner := folder.owner()) and owner.is_alive)


_followers = weakref.WeakKeyDictionary[Connection, SnapshotFollower]()


def follow_if_awaited(connection: Connection) -> None:
    """The blocking API makes its objects on our background loop, and these are not followed."""
    if _in_callers_loop() and connection not in _followers:
        _followers[connection] = SnapshotFollower(connection)
        connection.is_followed = True


async def first_look(connection: Connection) -> None:
    """For an object that was made without a request. One that does not answer is passed over."""
    if connection.is_followed:
        prompts.asker.set(_leave_unanswered)
        with log_and_ignore(ClusterError, TimeoutError):
            await asyncio.wait_for(connection.snapshot(), _FIRST_LOOK_SECONDS)


def latest_snapshot(connection: Connection) -> Snapshot:
    """Exact, unless that would block the event loop of someone who chose the async API."""
    follower = _followers.get(connection)
    if follower is None or not _in_callers_loop():
        return background_loop.run_blocking(connection.snapshot())
    follower.hurry()
    if error := follower.take_error():  # or a loop that polls would never learn of it
        raise error
    return connection.latest or Snapshot(
        connection.name, connection.spec.provider, "unreachable", 0
    )


def _in_callers_loop() -> bool:
    try:
        return asyncio.get_running_loop() is not background_loop.loop()
    except RuntimeError:
        return False


async def _leave_unanswered(prompt: str) -> str | None:
    """Hanging up passes the question on to a call that waits."""
    raise ClusterError("The session's login asks a question. Await any of its calls to answer.")
