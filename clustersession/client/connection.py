"""Reaches a session: its controller while it lives, and its stored history afterwards."""

import asyncio
import contextlib
import logging
import secrets
import sqlite3
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from clustersession.client import reachability
from clustersession.client.prompts import ask_person
from clustersession.client.sockets import SocketPool
from clustersession.history import database, reader, sessions
from clustersession.history.sessions import Owner, SessionFolder
from clustersession.model import debug
from clustersession.model.commands import Cancel, Command, Kill, StartDebugLog, Stop
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import BadInput, ClusterError, Timeout, Unreachable
from clustersession.model.snapshot import Snapshot
from clustersession.protocol.requests import (
    Accepted,
    Answer,
    Query,
    Question,
    Refused,
    Reply,
    Request,
    Submit,
    Watch,
    Working,
)

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_Said = Reply | Question | Working
_Keeper = Callable[[Streams], None]

_ANSWER_SECONDS = 60.0
_REVIVALS = 3
_POLL_SECONDS = 0.01
_DEBUG_TO_STDERR = logging.StreamHandler()
_log = logging.getLogger(__name__)


class Connection:
    def __init__(self, folder: SessionFolder) -> None:
        self.folder = folder
        self._record = folder.record()
        self.spec = self._record.spec
        self.name = self.spec.name
        self._owner: Owner | None = None
        self._wants_debug_log = debug.is_wanted()
        self._sockets = SocketPool()
        self.latest: Snapshot | None = None
        self.is_followed = False  # whether properties are read from `latest`

    @property
    def is_newest_of_its_name(self) -> bool:
        newest = sessions.newest(self.name)
        return newest is not None and newest.record().id == self._record.id

    async def submit(
        self, command: Command, code: bytes | None = None, code_file: str = ""
    ) -> Accepted:
        accepted: Accepted = await self._ask(Submit(secrets.token_hex(8), command, code, code_file))
        if accepted.warning:
            _log.warning(accepted.warning)
        if self.is_followed:  # so that they show the command's effect at once
            with log_and_ignore(ClusterError):
                await self.snapshot()
        return accepted

    async def snapshot(self, watch: Watch | None = None) -> Snapshot:
        """The controller leaves out the finished jobs that are known here, which can be many."""
        known = self.latest
        snapshot: Snapshot = await self._ask(
            replace(watch or Watch(), known=known.version if known else 0)
        )
        if known:
            jobs = {job.id: job for job in (*known.jobs, *snapshot.jobs)}
            snapshot = replace(snapshot, jobs=tuple(jobs.values()))
        self.remember(snapshot)
        return snapshot

    def remember(self, snapshot: Snapshot) -> None:
        """Answers to requests that overlap can arrive in any order."""
        known = self.latest
        if known is None or snapshot.state == "stopped" or snapshot.version >= known.version:
            self.latest = snapshot

    async def read(self, request: Request) -> Any:
        return await self._ask(request)

    async def take_over(self) -> None:
        """Move the controller to this host or, with `login=`, to the login host that answers
        now.
        """
        owner = self.folder.owner()
        if owner and not self.folder.has_ended and (not owner.is_here or self.spec.login):
            reachability.check_protocol(self._record)
            if self.folder.login_host.exists():
                self.folder.login_host.write_text("")
            await asyncio.to_thread(self._start_controller, owner.epoch + 1)
            self._owner = None

    async def controller_gone(self) -> None:
        while (owner := self.folder.owner()) and owner.is_alive:
            await asyncio.sleep(_POLL_SECONDS)

    @contextlib.asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[Streams]:
        """The connection itself, after the reply."""
        kept: list[Streams] = []
        _unless_refused(await self._reach(request, kept.append))
        with contextlib.closing(kept[0][1]):
            yield kept[0]

    async def _ask(self, request: Request) -> Any:
        if self._wants_debug_log:
            await self._start_debug_log()
        return _unless_refused(await self._reach(request))

    async def _start_debug_log(self) -> None:
        self._wants_debug_log = False
        debug.log_to(_DEBUG_TO_STDERR)
        await self._reach(Submit("debug", StartDebugLog()))  # an ended session refuses
        _log.debug("The debug log of %r is %s.", self.name, self.folder.debug_log)

    async def _reach(self, request: Request, keep: _Keeper | None = None) -> Reply:
        try:
            return await self._reach_or_revive(request, keep)
        except asyncio.TimeoutError:
            raise Timeout(
                f"The controller of session {self.name!r} has not answered for "
                f"{_ANSWER_SECONDS:.0f} s; see {self.folder.controller_log}."
            ) from None

    async def _reach_or_revive(self, request: Request, keep: _Keeper | None) -> Reply:
        revivals = polls = 0
        while True:
            if self._owner:
                with log_and_ignore(EOFError, ConnectionError, FileNotFoundError):
                    return await self._exchange(self._owner, request, keep)
            self._check_not_pruned()
            # In this order, since a controller records the end before it exits.
            self._owner, owner = None, self.folder.owner()
            alive = owner is not None and owner.is_alive
            if final := self.folder.final_snapshot():
                return self._from_history(request, final)
            reachability.check_protocol(self._record)
            reachability.check_host(self.folder, self._record, owner)
            if alive:
                self._owner = owner
                polls += 1
                if polls * _POLL_SECONDS > _ANSWER_SECONDS:
                    raise asyncio.TimeoutError
                if polls > 1:
                    await asyncio.sleep(_POLL_SECONDS)
            elif revivals < _REVIVALS:
                revivals += 1
                await asyncio.to_thread(self._start_controller, owner.epoch + 1 if owner else 1)
            else:
                log = self.folder.controller_log
                last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise ClusterError(
                    f"The controller of {self.name!r} keeps dying: {last} (in {log})."
                )

    def _check_not_pruned(self) -> None:
        """A later session of the same name may have its folder by now."""
        if not self.folder.path.exists() or self.folder.record().id != self._record.id:
            raise ClusterError(f"Session {self.name!r} has ended, and its history was pruned.")

    async def _exchange(self, owner: Owner, request: Request, keep: _Keeper | None) -> Reply:
        socket = await self._sockets.take(owner.socket)
        try:
            await socket.send(request)
            while True:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    said: _Said = await socket.receive(_Said)
                if isinstance(said, Question):
                    await socket.send(Answer(await ask_person(said.prompt)))
                elif not isinstance(said, Working):
                    break
        except BaseException:
            socket.close()
            raise
        if keep and not isinstance(said, Refused):
            keep(await asyncio.open_unix_connection(sock=socket.socket.dup(), limit=1 << 20))
        else:
            self._sockets.put_back(socket)
        return said

    def _start_controller(self, epoch: int) -> None:
        program = "clustersession.gateway" if self.spec.login else "clustersession.controller"
        with self.folder.controller_log.open("ab") as log:
            subprocess.run(
                [sys.executable, "-m", program, self.folder.path, str(epoch)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=Path(__file__).parents[2],  # so that it runs this very copy of the package
                start_new_session=True,
                check=False,
            )

    def _from_history(self, request: Request, final: Snapshot) -> Reply:
        if isinstance(request, Watch):
            return final
        if isinstance(request, Submit) and isinstance(request.command, Stop | Cancel | Kill):
            return Accepted(0)
        if not isinstance(request, Query):
            return Refused(f"Session {self.name!r} has ended and is read-only; start a new one.")
        try:
            with contextlib.closing(database.open_for_reading(self.folder.path)) as history:
                return reader.answer(self.folder.path, history, request)
        except (OSError, sqlite3.Error) as error:
            return Refused(f"Cannot read the history in {self.folder.path}: {error}.", False)


def _unless_refused(reply: Reply) -> Reply:
    if isinstance(reply, Refused):
        kind = Unreachable if reply.unreachable else BadInput if reply.bad_input else ClusterError
        raise kind(reply.message)
    return reply
