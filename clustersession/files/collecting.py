"""One fetch of what has changed in a copy: which files are whole, and in what order they land."""

import asyncio
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from clustersession.files import transfer
from clustersession.files.conflicts import HomeFolder, Incoming, Origin
from clustersession.files.hosts import Location, first_few
from clustersession.files.records import Synced, Table
from clustersession.files.workdir import is_loop_checkpoint
from clustersession.host.open_files import has_log_name
from clustersession.protocol.operations import Entry, Scanned

_NEW_FOLDER_SECONDS = 10.0  # after this, a new folder that keeps gaining files is fetched anyway
_SAVE_SECONDS = 600.0  # a file that is open for longer is no save, and holds back no other
_NUMBERED = re.compile(r"\d[^/]*$")


@dataclass(frozen=True)
class Selection:
    """Which of a copy's changes to fetch."""

    job: str  # unique among sessions, and ending in the job's number
    outputs: tuple[str, ...] | None = None  # patterns; None is everything
    running: bool = False  # ranks may be writing there now
    ended: bool = False  # the job will not run again
    # Of what `outputs` leaves out, this much is fetched all the same, for other nodes alone.
    relay_bytes: int = 0
    with_loop_checkpoints: bool = False
    closes: bool = True  # what an ended job's `outputs` left out is not fetched for a later job


@dataclass
class Fetched:
    files: int = 0
    bytes: int = 0
    other_versions: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)  # too large to pass on to other nodes

    @property
    def notice(self) -> str:
        names = first_few(self.other_versions)
        return f"Some files have more than one version. The others are kept beside them: {names}."


class Collection:
    def __init__(
        self,
        home: HomeFolder,
        table: Table[Synced],
        scanned: Scanned,
        selection: Selection,
        origin: Origin,
    ) -> None:
        self._home, self._table, self._scanned = home, table, scanned
        self._selection, self._origin = selection, origin
        self._present: Mapping[str, Entry] = scanned.rows or {}
        self._changed = {
            path: entry
            for path, entry in self._present.items()
            if (path not in table.rows or table.rows[path].copy != entry)
            and (selection.with_loop_checkpoints or not is_loop_checkpoint(path))
        }
        self._chosen = set(self._changed if selection.outputs is None else scanned.outputs)
        self._interrupted = set(scanned.interrupted)
        self._saving = set(scanned.saving)
        self._copied = transfer.Copied()

    async def run(
        self, copy: Location, drafts: Location, first_seen: dict[str, float], fetched: Fetched
    ) -> set[str]:
        """Returns the files that changed while they were being fetched.

        `first_seen` has the time at which each save or new folder was first found to be growing.
        """
        selection, copied = self._selection, self._copied
        self._drop_endless_saves(first_seen)
        whole = self._whole(first_seen) if selection.running else self._changed
        wanted = self._within_relay_limit(whole)
        if wanted:
            await self._fetch(copy, drafts, wanted, fetched)
        left = {path: entry for path, entry in whole.items() if path not in wanted}
        fetched.left += [path for path, entry in left.items() if entry.kind == "file"]
        if left and selection.ended and selection.closes and not selection.running:
            self._table.update(await asyncio.to_thread(self._as_left, left))
        for path, why in self._scanned.errors.items():
            if selection.outputs is None or path in self._chosen:
                copied.unreadable[path] = why
        copied.raise_errors(copy.path, self._home.path)
        # An old checkpoint may go only once the one that follows it is here.
        pending = (self._changed.keys() - whole.keys()) | copied.changed
        pending |= self._interrupted & self._changed.keys()
        logs = set(self._scanned.writing) - self._saving
        if not self._scanned.errors and all(map(has_log_name, pending - logs)):
            await self._follow_deletions()
        return copied.changed

    def _drop_endless_saves(self, first_seen: dict[str, float]) -> None:
        """A script may keep a file such as `metrics.h5` open and growing for its whole run."""
        now = time.monotonic()
        for path in first_seen.keys() - self._saving:
            if path not in self._present or self._present[path].kind != "folder":
                del first_seen[path]
        self._saving = {
            path for path in self._saving if now - first_seen.setdefault(path, now) < _SAVE_SECONDS
        }

    def _whole(self, first_seen: dict[str, float]) -> dict[str, Entry]:
        """While ranks run, leave out open files, and new folders that are still being filled."""
        scanned, now = self._scanned, time.monotonic()
        unfinished = self._interrupted.union(scanned.writing)
        saves = self._interrupted.difference(scanned.writing).union(self._saving)
        filling = {self._new_folder_of(path) for path in saves}
        for folder in filter(None, {self._new_folder_of(path) for path in scanned.recent}):
            if now - first_seen.setdefault(folder, now) < _NEW_FOLDER_SECONDS:
                filling.add(folder)
        filling.discard(None)
        if self._selection.ended:  # the folders are an ended job's, and only another still runs
            filling.clear()
        return {
            path: entry
            for path, entry in self._changed.items()
            if path not in unfinished and not (filling and self._new_folder_of(path) in filling)
        }

    def _within_relay_limit(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        room = self._selection.relay_bytes
        wanted = {path: entry for path, entry in entries.items() if path in self._chosen}
        others = [path for path in entries if path not in self._chosen] if room else []
        for path in sorted(others, key=lambda path: entries[path].size):
            room -= entries[path].size
            if room < 0:
                break
            wanted[path] = entries[path]
        return wanted

    async def _fetch(
        self, copy: Location, drafts: Location, wanted: dict[str, Entry], fetched: Fetched
    ) -> None:
        """While the job may go on, a new folder lands only when all of its files are here."""
        ordered = dict(sorted(wanted.items(), key=lambda item: item[0].split("/")))
        waiting: list[str] = []
        async for paths in transfer.write_drafts(copy, drafts, ordered, self._copied):
            waiting += paths
            ready = len(waiting)
            if waiting and not self._selection.ended:
                folder = self._new_folder_of(waiting[-1])
                ready = waiting.index(folder) if folder and folder in waiting else ready
            await self._land(waiting[:ready], drafts, fetched)
            del waiting[:ready]
        await self._land(waiting, drafts, fetched)
        await transfer.remove_drafts(drafts)

    async def _land(self, paths: list[str], drafts: Location, fetched: Fetched) -> None:
        saves = (path for path in self._copied.changed if not has_log_name(path))
        moving = set(filter(None, map(self._new_folder_of, saves)))
        if moving and not self._selection.ended:
            paths = [path for path in paths if self._new_folder_of(path) not in moving]
        if not paths:
            return
        torn = self._torn_folders()
        files = [
            Incoming(
                path,
                self._changed[path],
                f"{drafts.path}/{transfer.draft_name(path, self._changed[path])}",
                self._table.rows.get(path),
                path in self._interrupted,
                path in self._chosen,
                next((folder for folder in torn if f"{path}/".startswith(f"{folder}/")), None),
            )
            for path in paths
        ]
        landed = await asyncio.to_thread(self._home.land, files, self._origin)
        self._table.update(landed.synced)
        self._copied.unwritable.update(landed.errors)
        fetched.other_versions += landed.other_versions
        arrived = [each.copy for each in landed.synced.values() if each.copy.kind == "file"]
        fetched.files += len(arrived)
        fetched.bytes += sum(entry.size for entry in arrived)

    def _torn_folders(self) -> set[str]:
        """New folders such as `step-200`, whose writer was killed before it had filled them."""
        if self._selection.ended:
            return set()
        folders = {os.path.dirname(path) for path in self._interrupted}
        return {each for each in folders if each in self._changed and _NUMBERED.search(each)}

    def _new_folder_of(self, path: str) -> str | None:
        """The outermost folder that is new, among the path itself and those above it."""
        found = None
        while path:
            if path in self._changed and self._changed[path].kind == "folder":
                found = path
            path = path.rpartition("/")[0]
        return found

    def _as_left(self, entries: dict[str, Entry]) -> dict[str, Synced]:
        return {p: Synced(entry, self._home.current(p), "left") for p, entry in entries.items()}

    async def _follow_deletions(self) -> None:
        deleted = {p: synced for p, synced in self._table.rows.items() if p not in self._present}
        if deleted and self._scanned.marked:
            await asyncio.to_thread(self._home.remove, deleted, self._selection.job)
        self._table.update(dict.fromkeys(deleted))
