"""One fetch of what has changed in a copy: which files are whole, and in what order they land."""

import asyncio
import os
import re
import time
from collections.abc import Iterable, Mapping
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
_LOG_SECONDS = 15.0  # text that is open for longer is fetched as far as it has got
_LOG_BYTES_PER_SECOND = 500_000  # an open log is fetched whole, so a long one comes less often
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
    beside: frozenset[str] = frozenset()  # jobs that may have run at the same time
    partial: bool = False  # it has only some of the copy's files, and they may be outdated


@dataclass
class Sightings:
    """What earlier fetches saw in a copy whose ranks run. The times are the monotonic clock's."""

    growing_since: dict[str, float] = field(default_factory=dict)  # saves and new folders
    open_since: dict[str, float] = field(default_factory=dict)  # texts
    logs_fetched: dict[str, tuple[Entry, float]] = field(default_factory=dict)


@dataclass
class Fetched:
    files: int = 0
    bytes: int = 0
    other_versions: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)  # too large to pass on to other nodes
    copy_damaged: bool = False  # a cleaner of the temp folder has been there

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
            and not (selection.partial and _is_outdated(entry, table.rows.get(path)))
        }
        self._chosen = set(self._changed if selection.outputs is None else scanned.outputs)
        self._interrupted = set(scanned.interrupted)
        self._saving = set(scanned.saving)
        self._snapshots: set[str] = set()  # open files that may be no logs, so they land aside
        self._copied = transfer.Copied()

    async def run(
        self, copy: Location, drafts: Location, seen: Sightings, fetched: Fetched
    ) -> set[str]:
        """Returns the files that changed while they were being fetched."""
        selection, copied = self._selection, self._copied
        self._drop_endless_saves(seen.growing_since)
        whole, logs = self._changed, {}
        if selection.running:
            settled = self._outside_filling_folders(seen.growing_since)
            unfinished = self._interrupted.union(self._scanned.writing)
            whole = {path: entry for path, entry in settled.items() if path not in unfinished}
            logs = {path: settled[path] for path in self._due_logs(seen) if path in settled}
        wanted = self._within_relay_limit(whole)
        if wanted:
            await self._fetch(copy, drafts, wanted, fetched)
        if logs:
            await self._fetch_logs(copy, drafts, logs, seen, fetched)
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
        pending -= set(self._scanned.writing) - self._saving
        if not (self._scanned.errors or selection.partial) and all(map(has_log_name, pending)):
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

    def _outside_filling_folders(self, first_seen: dict[str, float]) -> dict[str, Entry]:
        """While ranks run, leave out the new folders that are still being filled."""
        scanned, now = self._scanned, time.monotonic()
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
            if not (filling and self._new_folder_of(path) in filling)
        }

    def _due_logs(self, seen: Sightings) -> Iterable[str]:
        """Open files that may stay open for the whole run, and would be lost with their node."""
        scanned, now = self._scanned, time.monotonic()
        if self._selection.ended:  # they are another job's
            return
        seen.open_since = {path: seen.open_since.get(path, now) for path in scanned.texts}
        lasting = [path for path, since in seen.open_since.items() if now - since >= _LOG_SECONDS]
        for path in (*scanned.appending, *lasting):
            if path in self._chosen and (entry := self._changed.get(path)):
                last, at = seen.logs_fetched.get(path, (None, None))
                if at is None or (entry != last and now - at > entry.size / _LOG_BYTES_PER_SECOND):
                    yield path

    async def _fetch_logs(
        self,
        copy: Location,
        drafts: Location,
        logs: dict[str, Entry],
        seen: Sightings,
        fetched: Fetched,
    ) -> None:
        appending = set(self._scanned.appending)
        self._snapshots = {p for p in logs if p not in appending and not has_log_name(p)}
        await self._fetch(copy, drafts, logs, fetched, strict=False)
        now, failed = time.monotonic(), self._copied.has_failed
        seen.logs_fetched.update((p, (entry, now)) for p, entry in logs.items() if not failed(p))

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
        self,
        copy: Location,
        drafts: Location,
        wanted: dict[str, Entry],
        fetched: Fetched,
        strict: bool = True,
    ) -> None:
        """While the job may go on, a new folder lands only when all of its files are here."""
        ordered = dict(sorted(wanted.items(), key=lambda item: item[0].split("/")))
        waiting: list[str] = []
        async for paths in transfer.write_drafts(copy, drafts, ordered, self._copied, strict):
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
                path in self._interrupted or path in self._snapshots,
                path in self._chosen,
                next((folder for folder in torn if f"{path}/".startswith(f"{folder}/")), None),
            )
            for path in paths
        ]
        landed = await asyncio.to_thread(self._home.land, files, self._origin)
        # A snapshot's file is still to be fetched, once it is closed.
        self._table.update({p: s for p, s in landed.synced.items() if p not in self._snapshots})
        self._copied.unwritable.update(landed.errors)
        fetched.other_versions += [
            name
            for name in landed.other_versions
            if name.rpartition(".unfinished-")[0] not in self._snapshots
        ]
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


def _is_outdated(entry: Entry, before: Synced | None) -> bool:
    """Whether that version, or a newer one, has been fetched."""
    return before is not None and before.how == "collected" and entry.mtime <= before.copy.mtime
