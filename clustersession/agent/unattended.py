"""What an agent does while no controller is linked, so that its work is there when one returns."""

import asyncio
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from clustersession.agent.uplink import Uplink
from clustersession.host.folders import is_private, make_folders
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.model.orders import AgentConfig
from clustersession.model.paths import ending_file
from clustersession.model.status import Facts, NodeStatus
from clustersession.protocol import frames
from clustersession.protocol.agent import Update

if TYPE_CHECKING:  # most agents never need it, and it is slow to import
    from clustersession.files.unfetched import UnfetchedResults

ABANDONED_SECONDS = 3600.0  # with neither a controller nor a worker at work
HOLDING_SECONDS = 14 * 86400.0  # the same, while it holds the only record of some work
_AWAY_SECONDS = 3.0  # a link that has only dropped is back before this
_SUSPENDED_SECONDS = 30.0
_SAVE_SECONDS = 10.0
_POLL_SECONDS = 1.0


class Unattended:
    def __init__(
        self, config: AgentConfig, facts: Facts, uplink: Uplink, status: Callable[[], NodeStatus]
    ) -> None:
        self._config, self._uplink, self._status = config, uplink, status
        self._session_folder = Path(config.session_folder)
        boot = int(facts.identity.rpartition("-")[2])
        self._ending = ending_file(self._session_folder, config.node, boot)
        self._needed_at = self._linked_at = self._noted_at = time.monotonic()
        self._is_working = False
        self._last_batch_of_work = 0
        self._is_saved = False  # all that it holds is in the session's folder
        self._has_removed_env_files = False

    def note(self, is_working: bool) -> None:
        """Call it every second."""
        now = time.monotonic()
        if now - self._noted_at > _SUSPENDED_SECONDS:  # Nobody could use it meanwhile.
            self._needed_at += now - self._noted_at
        self._noted_at = now
        if is_working or self._is_working:
            self._last_batch_of_work = self._uplink.spool.last
        self._is_working = is_working
        if self._uplink.linked:
            self._linked_at = now
        if self._uplink.linked or is_working:
            self._needed_at, self._has_removed_env_files = now, False
        elif now - self._needed_at >= ABANDONED_SECONDS:
            self._remove_env_files()

    @property
    def may_end(self) -> bool:
        idle = time.monotonic() - self._needed_at
        if idle < ABANDONED_SECONDS or not self._has_removed_env_files:
            return False
        allocation = self._config.allocation
        longest = allocation.hold_seconds if allocation.disposable else HOLDING_SECONDS
        return idle >= longest or not self._holds_work()

    async def run(self) -> None:
        """A batch node cannot be reached once its allocation is over, and gets little warning."""
        while self._config.allocation.needs_holder:
            await asyncio.sleep(_POLL_SECONDS)
            if self._is_away() and await asyncio.to_thread(is_private, self._session_folder):
                await self._save_while_away()

    def _is_away(self) -> bool:
        return not self._uplink.linked and time.monotonic() - self._linked_at >= _AWAY_SECONDS

    def _has_ended_workers(self) -> bool:
        """A controller takes a worker out of the orders once it has dealt with its end."""
        return any(worker.exit is not None for worker in self._status().workers)

    def _holds_work(self) -> bool:
        allocation = self._config.allocation
        if allocation.needs_holder:
            return not self._is_saved and (self._has_ended_workers() or bool(self._copies()))
        return self._has_ended_workers() or self._uplink.spool.forgotten < self._last_batch_of_work

    def _copies(self) -> list[str]:
        from clustersession.transport.remote.scanning import copies_under

        return list(copies_under(self._config.copies))

    def _remove_env_files(self) -> None:
        """No controller could, if the session has been stopped while this host was out of reach."""
        from clustersession.transport.remote.writing import remove_noted_env_files

        if not self._has_removed_env_files:
            for copy in self._copies():
                remove_noted_env_files(copy)
            self._has_removed_env_files = True

    async def _save_while_away(self) -> None:
        results: dict[str, UnfetchedResults] = {}
        due, was_working = 0.0, True
        while self._is_away():
            is_ending = any(w.exit is not None and not w.gone for w in self._status().workers)
            is_working = self._is_working or is_ending
            if not self._is_saved and (time.monotonic() >= due or was_working != is_working):
                self._is_saved = await self._save(results, complete=not is_working)
                due, was_working = time.monotonic() + _SAVE_SECONDS, is_working
            await asyncio.sleep(_POLL_SECONDS)
        self._is_saved = False
        with log_and_ignore(OSError):  # the controller has all of it from the link
            await asyncio.to_thread(self._ending.unlink, missing_ok=True)

    async def _save(self, results: "dict[str, UnfetchedResults]", complete: bool) -> bool:
        """Returns whether nothing is left to save."""
        running = any(w.pid and not w.gone for w in self._status().workers)
        saved = 0
        copies = await asyncio.to_thread(self._copies)
        for copy in copies:
            from clustersession.files.unfetched import UnfetchedResults

            folder = copy.removeprefix(self._config.copies)
            if copy not in results:
                results[copy] = UnfetchedResults(self._session_folder, self._config.node, folder)
            with log_and_ignore(ClusterError, OSError):
                await results[copy].save(copy, running, complete)
                saved += 1
        if not complete:
            return False
        with log_and_ignore(OSError):
            if self._has_ended_workers():
                await self._save_ending()
            return saved == len(copies)
        return False

    async def _save_ending(self) -> None:
        """What a link would have carried: the status, and the records that are not stored yet."""
        spool, draft = self._uplink.spool, self._ending.with_suffix(".new")
        await asyncio.to_thread(make_folders, draft.parent)
        with draft.open("wb") as file:
            file.write(frames.pack(Update(self._status(), spool.last)))
            for number in range(spool.forgotten, spool.last):
                if number < spool.forgotten:  # a controller has come back
                    break
                file.write(spool.frame_after(number) or b"")
                await asyncio.sleep(0)
        os.replace(draft, self._ending)
