"""One folder on this host, called home, and its copies on hosts that do not share it.

For each path of each copy it remembers how both sides looked when they were last compared. So it
knows which side has changed since: `stage` sends what changed at home, and `collect` fetches what
changed in the copy. Neither overwrites a change that the other has yet to carry.
"""

import asyncio
import hashlib
import os
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from clustersession.files import credentials, transfer
from clustersession.files.collecting import Collection, Fetched, Selection, Sightings
from clustersession.files.conflicts import HomeFolder, Origin, Results
from clustersession.files.hosts import FileError, Location, local
from clustersession.files.known_results import KnownResults
from clustersession.files.records import Synced, Table
from clustersession.files.workdir import Workdir, list_workdir, may_travel
from clustersession.host.folders import make_folders
from clustersession.model.errors import BadInput
from clustersession.protocol.operations import Entry, MarkCopy, NoteEnvFiles, Remove, Scan, Scanned

_TRIES = 4  # at a file that still changes, though its job's ranks have gone


@dataclass(frozen=True)
class HomeListing:
    """What copies should have."""

    workdir: Workdir
    results: Results


@dataclass
class Sent:
    files: int = 0
    credentials: list[str] = field(default_factory=list)  # that were left out
    copy_damaged: bool = False  # a cleaner of the temp folder had been there


class Synchroniser:
    def __init__(
        self, home: str, records: Path, only: str | None = None, known_results: Path | None = None
    ) -> None:
        """With `only`, a pattern, the rest of the folder is none of its business.

        `known_results` is the file in which all sessions list the results that they bring home.
        """
        self.home, self._only, self._records = home, only, records
        self._known_results = KnownResults(home, known_results)
        self._folder = HomeFolder(home, records)
        self._staged_at = Table(records / "staged-at", int)
        self._listed = Table(records / "listed", bool)
        self._synced: dict[str, Table[Synced]] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._listing = threading.Lock()
        self._seen: defaultdict[str, Sightings] = defaultdict(Sightings)
        self._id = hashlib.sha256(os.fsencode(records)).hexdigest()[:8]

    async def list_home(self, limit: int, is_restart: bool = False) -> HomeListing:
        """Results travel even where `.gitignore` lists them, as it often does checkpoints.

        A job that restarts is not failed by a folder that has outgrown the limit meanwhile. It
        goes on with the paths that it began with.
        """
        return await asyncio.to_thread(self._list_home, limit, is_restart)

    async def watch(self, name: str, copy: Location) -> None:
        """Send nothing, but take note of what is there, so that `collect` fetches only news."""
        async with self._locks[name]:
            self._staged_at.update({name: time.time_ns()})
            if (table := self._table(name)).is_new:
                present = await self._entries(copy)
                table.update({path: Synced(entry, None, "left") for path, entry in present.items()})

    async def stage(
        self,
        name: str,
        copy: Location,
        listing: Awaitable[HomeListing],
        running: bool = False,
        only_missing: bool = False,
    ) -> Sent:
        """Bring the copy up to date. If ranks are `running` there, their own files are spared.

        The copy is scanned while home is still being listed.
        """
        listed = asyncio.ensure_future(listing)
        listed.add_done_callback(lambda done: done.cancelled() or done.exception())
        async with self._locks[name]:
            started, table = time.time_ns(), self._table(name)
            marked = await copy.host.call(MarkCopy(copy.path, forget_saves=not running))
            scanned = await self._scan(copy, ())
            present = scanned.rows or {}
            is_damaged = not marked.was_whole and not table.is_new
            if is_damaged:
                table.update(dict.fromkeys(table.rows.keys() - present.keys()))
            if table.is_new:  # whatever is there, no job of ours has made it
                table.update({p: Synced(entry, None, "left") for p, entry in present.items()})
            if not running or name not in self._staged_at.rows:
                self._staged_at.update({name: started})
            workdir, results = (await listed).workdir, (await listed).results
            wanted = {**workdir.entries, **results.relayed}
            # What a rank writes to a file that has been replaced or removed is lost.
            spared = set(scanned.writing if running else ())
            if only_missing:
                spared.update(present)
            if await self._remove_unwanted(table, copy, wanted, spared, running):
                present = await self._entries(copy)
            sent = Sent(credentials=list(workdir.credentials), copy_damaged=is_damaged)
            sources = {self.home: workdir.entries, self._folder.relay: results.relayed}
            for root, entries in sources.items():
                outdated = {
                    path: entry
                    for path, entry in entries.items()
                    if _is_outdated(entry, table.rows.get(path), present.get(path))
                    and path not in spared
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
            since = self._staged_at.rows.get(name, 0)
            origin = Origin(name, selection.job, since, selection.ended, selection.beside)
            drafts = self._drafts(name, local(self.home))
            for _ in range(_TRIES):
                scanned = await self._scan(copy, selection.outputs or ())
                collection = Collection(self._folder, table, scanned, selection, origin)
                fetched.copy_damaged |= self._only is None and not scanned.marked
                try:
                    changed = await collection.run(copy, drafts, self._seen[name], fetched)
                finally:
                    if fetched.files:
                        self._known_results.add(self._folder.result_paths())
                if selection.running or not changed:
                    return fetched
            raise FileError(f"{copy.path}/{min(changed)}: it changed whenever it was being fetched")

    def start_from(self, name: str, records: Path) -> None:
        """Take over what the synchroniser with those records knows of the copy."""
        make_folders(self._records)
        shutil.copyfile(records / f"synced-{name}", self._records / f"synced-{name}")
        self._synced.pop(name, None)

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
        if found := self._env_files(name):
            await copy.host.call(Remove(copy.path, dict(found)))
            self._table(name).update(dict.fromkeys(found))

    async def note_env_files(self, name: str, copy: Location, sent: Iterable[str]) -> None:
        """Leave a list of them beside the copy, in case we cannot reach it again."""
        if any(map(credentials.is_env_file, sent)):
            await copy.host.call(NoteEnvFiles(copy.path, dict(self._env_files(name))))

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

    def _env_files(self, name: str) -> dict[str, Entry]:
        rows = self._table(name).rows.items()
        return {p: s.copy for p, s in rows if s.how != "collected" and credentials.is_env_file(p)}

    def _drafts(self, name: str, folder: Location) -> Location:
        return transfer.drafts_in(folder, f"{self._id}-{name}")

    def _list_home(self, limit: int, is_restart: bool) -> HomeListing:
        earlier = self._listed.rows
        with self._listing:
            try:
                workdir = self._list_within(limit)
            except BadInput:
                if not is_restart:
                    raise
                workdir = list_workdir(self.home, limit, earlier, only_exempt=True)
            if earlier.keys() != workdir.entries.keys():
                gone = dict.fromkeys(earlier.keys() - workdir.entries.keys())
                self._listed.update(
                    {**gone, **dict.fromkeys(workdir.entries.keys() - earlier, True)}
                )
        results = self._folder.results(workdir.entries)
        for path, entry in results.here.items():
            if workdir.entries.get(path) is not entry and may_travel(path):
                workdir.entries[path] = entry
        for path in results.relayed:
            workdir.entries.pop(path, None)
        return HomeListing(workdir, results)

    def _list_within(self, limit: int) -> Workdir:
        own = self._folder.result_paths()
        try:
            return list_workdir(self.home, limit, own | self._known_results.paths)
        except BadInput:
            if not self._known_results.read_again():
                raise
        return list_workdir(self.home, limit, own | self._known_results.paths)

    async def _scan(self, copy: Location, outputs: tuple[str, ...]) -> Scanned:
        only = self._only
        scan = Scan(copy.path, outputs) if only is None else Scan(copy.path, (only,), True)
        scanned: Scanned = await copy.host.call(scan)
        return scanned

    async def _entries(self, copy: Location) -> dict[str, Entry]:
        return (await self._scan(copy, ())).rows or {}

    async def _remove_unwanted(
        self,
        table: Table[Synced],
        copy: Location,
        wanted: Mapping[str, Entry],
        spared: Container[str],
        running: bool,
    ) -> bool:
        removable = ("sent",) if running else ("sent", "collected")
        unwanted = {
            path: synced.copy
            for path, synced in table.rows.items()
            if synced.how in removable
            and (path not in wanted or wanted[path].kind != synced.copy.kind)
            and path not in spared
            and may_travel(path)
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
        secret = await asyncio.to_thread(credentials.among, home.path, outdated)
        sent.credentials += secret
        entries = {p: credentials.as_sent(p, e) for p, e in outdated.items() if p not in secret}
        same = await transfer.same_content(home, entries, copy, present)
        differing = {path: entry for path, entry in entries.items() if path not in same}
        copied = await transfer.copy_entries(home, copy, differing, self._id, expected=present)
        there = {**{path: present[path] for path in same}, **copied.entries}
        self._table(name).update({p: Synced(e, outdated[p], "sent") for p, e in there.items()})
        sent.files += sum(entry.kind == "file" for entry in copied.entries.values())
        await self.note_env_files(name, copy, there)
        copied.raise_errors(home.path, copy.path)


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
