"""One folder on this host, called home, and its copies on hosts that do not share it.

For each path of each copy it remembers how both sides looked when they were last compared. So it
knows which side has changed since: `stage` sends what changed at home, and `collect` fetches what
changed in the copy. Neither overwrites a change that the other has yet to carry.
"""

import asyncio
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from clustersession.files import credentials, transfer
from clustersession.files.conflicts import HomeFolder, Incoming, Origin, Results
from clustersession.files.hosts import Location, local
from clustersession.files.records import Synced, Table
from clustersession.files.workdir import Workdir, is_loop_checkpoint, list_workdir, stays_at_home
from clustersession.host.open_files import has_log_name
from clustersession.model.errors import ClusterError
from clustersession.protocol.operations import Entry, MarkCopy, Remove, Scan, Scanned

_NEW_FOLDER_SECONDS = 10.0  # after this, a new folder that keeps gaining files is fetched anyway
_SEND_TRIES = 4


@dataclass(frozen=True)
class HomeListing:
    """What copies should have."""

    workdir: Workdir
    results: Results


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
class Sent:
    files: int = 0
    credentials: list[str] = field(default_factory=list)  # that were left out


@dataclass
class Fetched:
    files: int = 0
    bytes: int = 0
    other_versions: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)  # too large to pass on to other nodes


class Synchroniser:
    def __init__(self, home: str, records: Path, only: str | None = None) -> None:
        """With `only`, a pattern, the rest of the folder is none of its business."""
        self.home, self._only, self._records = home, only, records
        self._folder = HomeFolder(home, records)
        self._staged_at = Table(records / "staged-at", int)
        self._synced: dict[str, Table[Synced]] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._first_seen: dict[tuple[str, str], float] = {}
        self._id = hashlib.sha256(os.fsencode(records)).hexdigest()[:8]

    async def list_home(self, limit: int) -> HomeListing:
        """Results travel even where `.gitignore` lists them, as it often does checkpoints."""

        def listed() -> HomeListing:
            results = self._folder.results()
            workdir = list_workdir(self.home, limit, results.here)
            for path, entry in results.here.items():
                if not stays_at_home(path) and not credentials.is_credential_path(path):
                    workdir.entries[path] = entry
            for path in results.relayed:
                workdir.entries.pop(path, None)
            return HomeListing(workdir, results)

        return await asyncio.to_thread(listed)

    async def watch(self, name: str, copy: Location) -> None:
        """Send nothing, but take note of what is there, so that `collect` fetches only news."""
        async with self._locks[name]:
            self._staged_at.update({name: time.time_ns()})
            if (table := self._table(name)).is_new:
                present = (await self._scan(copy, ()))[0]
                table.update({path: Synced(entry, None, "left") for path, entry in present.items()})

    async def stage(
        self,
        name: str,
        copy: Location,
        listing: HomeListing,
        running: bool = False,
    ) -> Sent:
        """Bring the copy up to date. If ranks are `running` there, their own files are spared."""
        workdir, results = listing.workdir, listing.results
        async with self._locks[name]:
            started, table = time.time_ns(), self._table(name)
            marked = await copy.host.call(MarkCopy(copy.path, forget_saves=not running))
            present = (await self._scan(copy, ()))[0]
            if not marked.was_whole and not table.is_new:  # a cleaner of old files has been there
                table.update(dict.fromkeys(table.rows.keys() - present.keys()))
            if table.is_new:  # whatever is there, no job of ours has made it
                table.update({p: Synced(entry, None, "left") for p, entry in present.items()})
            if not running or name not in self._staged_at.rows:
                self._staged_at.update({name: started})
            wanted = {**workdir.entries, **results.relayed}
            if await self._remove_unwanted(table, copy, wanted, running):
                present = (await self._scan(copy, ()))[0]
            sent = Sent(credentials=list(workdir.credentials))
            sources = {self.home: workdir.entries, self._folder.relay: results.relayed}
            for root, entries in sources.items():
                outdated = {
                    path: entry
                    for path, entry in entries.items()
                    if _is_outdated(entry, table.rows.get(path), present.get(path))
                    and not (running and _is_ranks_own(path, entry, table.rows, present, results))
                }
                if outdated:
                    await self._send(name, local(root), copy, outdated, present, sent)
            return sent

    async def collect(
        self, name: str, copy: Location, selection: Selection, fetched: Fetched | None = None
    ) -> Fetched:
        """Fetch what has changed in the copy. A file that fails does not hold up the others."""
        async with self._locks[name]:
            table, fetched = self._table(name), fetched or Fetched()
            if table.is_new:  # nothing was ever sent there
                return fetched
            present, scanned = await self._scan(copy, selection.outputs or ())
            changed = _changed(present, table.rows, selection)
            whole = self._whole(name, changed, scanned, selection)
            chosen = set(whole if selection.outputs is None else scanned.outputs)
            wanted = _within_relay_limit(whole, chosen, selection.relay_bytes)
            copied = await self._fetch(name, copy, wanted, chosen, scanned, selection, fetched)
            left = {path: entry for path, entry in whole.items() if path not in wanted}
            if selection.ended and selection.closes and not selection.running:
                table.update({p: self._left(p, entry) for p, entry in left.items()})
            fetched.left += [path for path, entry in left.items() if entry.kind == "file"]
            unlisted = {
                path: why
                for path, why in scanned.errors.items()
                if selection.outputs is None or path in chosen
            }
            copied.unreadable.update(unlisted)
            copied.raise_errors(copy.path, self.home)
            if copied.changed and not selection.running:
                raise ClusterError(f"{min(copied.changed)} changed while it was being fetched")
            # An old checkpoint may go only once the one that follows it is here.
            pending = (changed.keys() - whole.keys()) | copied.changed
            if not scanned.errors and all(map(has_log_name, pending)):
                await self._follow_deletions(table, present, scanned, selection)
            return fetched

    def last_seen(self, name: str) -> dict[str, Entry]:
        return {path: synced.copy for path, synced in self._table(name).rows.items()}

    async def note_uploaded(self, name: str, entries: Mapping[str, Entry], moment: int) -> None:
        """They are no job's results. Only a version that is newer than `moment` replaces them."""

        def noted() -> dict[str, Synced]:
            homes = ((path, self._folder.current(path)) for path in entries)
            return {
                path: Synced(entries[path], home if home and home.ctime <= moment else None, "left")
                for path, home in homes
            }

        async with self._locks[name]:
            self._table(name).update(await asyncio.to_thread(noted))

    async def remove_env_files(self, name: str, copy: Location) -> None:
        """From a copy that outlives its session."""
        rows = self._table(name).rows.items()
        found = {p: s.copy for p, s in rows if s.how != "collected" and credentials.is_env_file(p)}
        if found:
            await copy.host.call(Remove(copy.path, dict(found)))
            self._table(name).update(dict.fromkeys(found))

    async def forget(self, name: str) -> None:
        """That copy is gone, or out of reach for good."""
        self._table(name).delete()
        del self._synced[name]
        for root in (self.home, self._folder.relay):
            await transfer.remove_drafts(self._drafts(name, local(root)))

    def _table(self, name: str) -> Table[Synced]:
        if name not in self._synced:
            self._synced[name] = Table(self._records / f"synced-{name}", Synced.read)
        return self._synced[name]

    def _drafts(self, name: str, folder: Location) -> Location:
        return transfer.drafts_in(folder, f"{self._id}-{name}")

    def _left(self, path: str, entry: Entry) -> Synced:
        return Synced(entry, self._folder.current(path), "left")

    async def _scan(
        self, copy: Location, outputs: tuple[str, ...]
    ) -> tuple[dict[str, Entry], Scanned]:
        only = self._only
        scan = Scan(copy.path, outputs) if only is None else Scan(copy.path, (only,), True)
        scanned: Scanned = await copy.host.call(scan)
        return scanned.rows or {}, scanned

    async def _remove_unwanted(
        self, table: Table[Synced], copy: Location, wanted: Mapping[str, Entry], running: bool
    ) -> bool:
        removable = ("sent",) if running else ("sent", "collected")
        unwanted = {
            path: synced.copy
            for path, synced in table.rows.items()
            if synced.how in removable
            and (path not in wanted or wanted[path].kind != synced.copy.kind)
            and not (stays_at_home(path) or credentials.is_credential_path(path))
        }
        if unwanted:
            await copy.host.call(Remove(copy.path, dict(unwanted)))
            table.update(dict.fromkeys(unwanted))
        return bool(unwanted)

    async def _send(
        self,
        name: str,
        home: Location,
        copy: Location,
        outdated: dict[str, Entry],
        present: Mapping[str, Entry],
        sent: Sent,
    ) -> None:
        """A file that changes here while it is sent is sent again."""
        secret = await asyncio.to_thread(credentials.among, home.path, outdated)
        sent.credentials += secret
        for path in secret:
            del outdated[path]
        for _ in range(_SEND_TRIES):
            entries = {path: credentials.as_sent(path, e) for path, e in outdated.items()}
            same = await transfer.same_content(home, entries, copy, present)
            differing = {path: entry for path, entry in entries.items() if path not in same}
            copied = await transfer.copy_entries(home, copy, differing, self._id, expected=present)
            there = {**{path: present[path] for path in same}, **copied.entries}
            self._table(name).update({p: Synced(e, outdated[p], "sent") for p, e in there.items()})
            sent.files += sum(entry.kind == "file" for entry in copied.entries.values())
            copied.raise_errors(home.path, copy.path)
            if not copied.changed:
                return
            outdated = await home.stat(*copied.changed)
        transfer.require_unchanged(home, [path for path in outdated if not has_log_name(path)])

    def _whole(
        self, name: str, changed: dict[str, Entry], scanned: Scanned, selection: Selection
    ) -> dict[str, Entry]:
        """While ranks run, leave out open files, and new folders that are still being filled."""
        if not selection.running:
            return changed
        unfinished = {*scanned.writing, *scanned.interrupted}
        saving = {_new_folder_of(path, changed) for path in unfinished if not has_log_name(path)}
        now = time.monotonic()
        for folder in {_new_folder_of(path, changed) for path in scanned.recent}:
            if folder and now - self._first_seen.setdefault((name, folder), now) < (
                _NEW_FOLDER_SECONDS
            ):
                saving.add(folder)
        saving.discard(None)
        if selection.ended:  # the folders are an ended job's, and only another job still runs
            saving.clear()
        return {
            path: entry
            for path, entry in changed.items()
            if path not in unfinished and not (saving and _new_folder_of(path, changed) in saving)
        }

    async def _fetch(
        self,
        name: str,
        copy: Location,
        wanted: dict[str, Entry],
        chosen: set[str],
        scanned: Scanned,
        selection: Selection,
        fetched: Fetched,
    ) -> transfer.Copied:
        """While the job may go on, a new folder lands only when all of its files are here."""
        copied, table = transfer.Copied(), self._table(name)
        if not wanted:
            return copied
        since, interrupted = self._staged_at.rows.get(name, 0), set(scanned.interrupted)
        origin = Origin(name, selection.job, since, selection.ended)
        drafts = self._drafts(name, local(self.home))
        ordered = dict(sorted(wanted.items(), key=lambda item: item[0].split("/")))

        async def land(paths: list[str]) -> None:
            moving = {_new_folder_of(p, wanted) for p in copied.changed if not has_log_name(p)}
            if moving - {None} and not selection.ended:
                paths = [p for p in paths if _new_folder_of(p, wanted) not in moving - {None}]
            files = [
                Incoming(
                    path,
                    wanted[path],
                    f"{drafts.path}/{transfer.draft_name(path, wanted[path])}",
                    table.rows.get(path),
                    path in interrupted,
                    path in chosen,
                )
                for path in paths
            ]
            landed = await asyncio.to_thread(self._folder.land, files, origin)
            table.update(landed.synced)
            copied.unwritable.update(landed.errors)
            fetched.other_versions += landed.other_versions
            arrived = [s.copy for s in landed.synced.values() if s.copy.kind == "file"]
            fetched.files += len(arrived)
            fetched.bytes += sum(entry.size for entry in arrived)

        waiting: list[str] = []
        async for paths in transfer.write_drafts(copy, drafts, ordered, copied):
            waiting += paths
            unfinished = not selection.ended and waiting and _new_folder_of(waiting[-1], wanted)
            ready = len(waiting) - (_count_under(unfinished, waiting) if unfinished else 0)
            if ready:
                await land(waiting[:ready])
                del waiting[:ready]
        await land(waiting)
        await transfer.remove_drafts(drafts)
        return copied

    async def _follow_deletions(
        self,
        table: Table[Synced],
        present: dict[str, Entry],
        scanned: Scanned,
        selection: Selection,
    ) -> None:
        deleted = {path: synced for path, synced in table.rows.items() if path not in present}
        if deleted and scanned.marked:
            await asyncio.to_thread(self._folder.remove, deleted, selection.job)
        table.update(dict.fromkeys(deleted))


def _is_outdated(home: Entry, before: Synced | None, there: Entry | None) -> bool:
    if there is None:
        return True
    if before is None:
        return there.kind == home.kind == "folder"
    return there == before.copy and home != before.home


def _is_ranks_own(
    path: str,
    home: Entry,
    synced: Mapping[str, Synced],
    present: Mapping[str, Entry],
    results: Results,
) -> bool:
    """Whether the copy's ranks have written or deleted it, and the user has not changed it."""
    before = synced.get(path)
    if before is None:
        return False
    if path not in present:
        return before.home == home
    return before.how == "collected" and path not in results.edited


def _changed(
    present: Mapping[str, Entry], synced: Mapping[str, Synced], selection: Selection
) -> dict[str, Entry]:
    return {
        path: entry
        for path, entry in present.items()
        if (path not in synced or synced[path].copy != entry)
        and (selection.with_loop_checkpoints or not is_loop_checkpoint(path))
    }


def _within_relay_limit(entries: dict[str, Entry], chosen: set[str], room: int) -> dict[str, Entry]:
    wanted = {path: entry for path, entry in entries.items() if path in chosen}
    others = [path for path in entries if path not in chosen] if room else []
    for path in sorted(others, key=lambda path: entries[path].size):
        room -= entries[path].size
        if room < 0:
            break
        wanted[path] = entries[path]
    return wanted


def _new_folder_of(path: str, changed: Mapping[str, Entry]) -> str | None:
    """The outermost folder that is new, among the path itself and those above it."""
    found = None
    while path:
        if path in changed and changed[path].kind == "folder":
            found = path
        path = path.rpartition("/")[0]
    return found


def _count_under(folder: str, paths: list[str]) -> int:
    """How many of the sorted paths, at their end, are that folder or lie in it."""
    return len(paths) - paths.index(folder) if folder in paths else 0
