"""Decides where a result lands at home, and puts it there. No version is ever overwritten unseen.

NAME                   the newest version, or the user's if they have changed it meanwhile
NAME.from-node-1       that node's version, where another has the name
NAME.unfinished-node-1 a file that was cut short, or is still being written
NAME.before-job-3      what was there before, if the job that replaced it never saw it
"""

import filecmp
import itertools
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from clustersession.files.records import Arrived, Synced, Table
from clustersession.host.file_formats import is_whole_zip
from clustersession.host.open_files import ends_with_newline
from clustersession.model.debug import log_and_ignore
from clustersession.protocol.operations import Entry
from clustersession.transport.remote.scanning import entry_at, join
from clustersession.transport.remote.writing import checked_path, move, put_in_place


class Incoming(NamedTuple):
    path: str
    entry: Entry  # in the copy
    draft: str
    before: Synced | None
    interrupted: bool  # its writer died with the file open
    chosen: bool  # it is among the job's outputs, or the job names none
    torn_folder: str | None  # that it lies in, whose writer died before it was whole


@dataclass(frozen=True)
class Origin:
    """Where some results come from."""

    copy: str
    job: str  # unique among sessions, and ending in the job's number
    since: int  # when the copy was last brought up to date, in nanoseconds on this host's clock
    ended: bool  # the job will not run again
    beside: frozenset[str] = frozenset()  # jobs whose results it may not replace, seen or not


@dataclass
class Landed:
    synced: dict[str, Synced] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    other_versions: list[str] = field(default_factory=list)


@dataclass
class Results:
    """The paths that jobs have written, as they are now."""

    here: dict[str, Entry] = field(default_factory=dict)
    relayed: dict[str, Entry] = field(default_factory=dict)
    edited: set[str] = field(default_factory=set)  # the version here is the user's


class HomeFolder:
    """Its methods block, and are safe to call from several threads."""

    def __init__(self, path: str, records: Path) -> None:
        self.path, self.relay = path, str(records / "relay")
        self._arrived = Table(records / "arrived", Arrived.read)
        # Written before files are moved in, so that a successor knows them for ours.
        self._arriving = Table(records / "arriving", Arrived.read)
        self._lock = threading.Lock()
        self._adopt_interrupted_arrivals()

    def result_paths(self) -> set[str]:
        with self._lock:
            return set(self._arrived.rows)

    def results(self, listed: Mapping[str, Entry]) -> Results:
        """`listed` has entries that were looked up a moment ago."""
        results = Results()
        with self._lock:
            known = dict(self._arrived.rows)
        for path, arrived in known.items():
            if (found := listed.get(path)) and found == arrived.entry and not arrived.relayed:
                results.here[path] = found
                continue
            with log_and_ignore(OSError):
                entry = self._entry(path)
                if arrived.relayed and arrived.entry and entry == arrived.hides:
                    results.relayed[path] = arrived.entry
                elif entry:
                    results.here[path] = entry
                    if entry != arrived.entry:
                        results.edited.add(path)
        return results

    def current(self, path: str) -> Entry | None:
        """The version that copies are given."""
        with log_and_ignore(OSError):
            entry, arrived = self._entry(path), self._arrived.rows.get(path)
            return (
                arrived.entry if arrived and arrived.relayed and entry == arrived.hides else entry
            )
        return None

    def land(self, files: Sequence[Incoming], origin: Origin) -> Landed:
        landed = Landed()
        with self._lock:
            expected = {
                file.path: Arrived(file.entry, origin.copy, origin.job)
                for file in files
                if file.chosen and not file.torn_folder and file.entry.kind == "file"
            }
            self._arriving.update(expected)
            changes: dict[str, Arrived | None] = {}
            for file in files:
                try:
                    checked_path(self.path, file.path)
                    land = self._land if file.chosen else self._land_in_relay
                    if file.torn_folder:
                        land = self._land_torn
                    home = land(file, origin, changes, landed)
                    landed.synced[file.path] = Synced(file.entry, home, "collected")
                except OSError as error:
                    landed.errors[file.path] = str(error.strerror)
            self._arrived.update(changes)
            self._arriving.update(dict.fromkeys(expected))
        return landed

    def remove(self, deleted: Mapping[str, Synced], job: str) -> None:
        """Follow a job that has deleted what it made itself, such as its older checkpoints."""
        with self._lock:
            gone: dict[str, Arrived | None] = {}
            for path in sorted(deleted, reverse=True):
                arrived = self._arrived.rows.get(path)
                if not arrived or arrived.job != job or not arrived.entry:
                    continue
                target = join(self.relay if arrived.relayed else self.path, path)
                with log_and_ignore(OSError):
                    if deleted[path].home == arrived.entry == entry_at(target, False):
                        (os.rmdir if arrived.entry.kind == "folder" else os.unlink)(target)
                        gone[path] = None
            self._arrived.update(gone)

    def _land(
        self, file: Incoming, origin: Origin, changes: dict[str, Arrived | None], landed: Landed
    ) -> Entry | None:
        """Returns the entry at its path, if that is this very version."""
        path = file.path
        self._drop_our_links_above(path, changes)
        present = self._entry(path)
        ours = self._ours(path, present)

        def keep_beside(label: str) -> None:
            name = self._free_name(f"{path}.{label}-{origin.copy}", origin.copy, origin.job)
            entry = put_in_place(file.draft, file.entry, join(self.path, name))
            changes[name] = Arrived(entry, origin.copy, origin.job)
            landed.other_versions.append(name)

        if path not in self._arrived.rows:  # whichever version wins, later ranks must get it
            changes[path] = Arrived(None, origin.copy, origin.job)
        if file.entry.kind == "folder" and os.path.isdir(join(self.path, path)):
            return present
        if _is_unfinished(file) and not _is_best_there_is(file, present, ours, origin):
            keep_beside("unfinished")
            return None
        is_neighbours = ours is not None and ours.job in origin.beside
        if present and (is_neighbours or not self._has_seen(file, present)):
            if self._is_same(file, present):
                return present
            if ours is None and not _may_replace_unseen(file, present, origin):
                keep_beside("from")
                return None
            if ours and ours.origin != origin.copy and present.mtime > file.entry.mtime:
                keep_beside("from")
                return None
            if ours is None or ours.origin != origin.copy or is_neighbours:
                self._move_aside(path, ours, origin, changes, landed)
        entry = self._replace(file, present)
        changes[path] = Arrived(entry, origin.copy, origin.job)
        self._drop_own_older_version(path, origin, changes)
        return entry

    def _land_torn(
        self, file: Incoming, origin: Origin, changes: dict[str, Arrived | None], landed: Landed
    ) -> Entry | None:
        """The whole folder gets another name, or the next attempt would try to load it."""
        folder = f"{file.torn_folder}.unfinished-{origin.copy}"
        if file.chosen:
            path = folder + file.path.removeprefix(file.torn_folder or "")
            self._drop_our_links_above(path, changes)
            put_in_place(file.draft, file.entry, join(self.path, path))
            if path == folder:
                landed.other_versions.append(folder)
        return None

    def _land_in_relay(
        self, file: Incoming, origin: Origin, changes: dict[str, Arrived | None], landed: Landed
    ) -> Entry | None:
        """Nobody has asked for these, so only the newest whole version is kept."""
        present, earlier = self._entry(file.path), self._arrived.rows.get(file.path)
        if file.entry.kind == "folder" and present:
            return present
        if earlier and earlier.entry and earlier.origin != origin.copy:
            has_seen = file.before is not None and file.before.home == earlier.entry
            if not has_seen and earlier.entry.mtime > file.entry.mtime:
                return None
        was_edited = present and not self._ours(file.path, present) and present.ctime > origin.since
        if _is_unfinished(file) or was_edited:
            return None
        self._drop_relayed_links(file.path, changes)
        entry = put_in_place(file.draft, file.entry, join(self.relay, file.path))
        changes[file.path] = Arrived(entry, origin.copy, origin.job, True, present)
        return entry

    def _entry(self, path: str) -> Entry | None:
        """The user's link to a file counts as that file. A link that a job made is a link."""
        arrived = self._arrived.rows.get(path)
        is_our_link = arrived and arrived.entry and arrived.entry.kind == "link"
        return entry_at(join(self.path, path), follow=not is_our_link)

    def _ours(self, path: str, present: Entry | None) -> Arrived | None:
        """The record of the version at that path, unless it is the user's."""
        arrived = self._arrived.rows.get(path)
        return arrived if present and arrived and arrived.entry == present else None

    def _adopt_interrupted_arrivals(self) -> None:
        adopted = {}
        for path, arriving in self._arriving.rows.items():
            with log_and_ignore(OSError):
                found, sent = entry_at(join(self.path, path), False), arriving.entry
                if found and sent and (found.size, found.mtime) == (sent.size, sent.mtime):
                    adopted[path] = arriving._replace(entry=found)
        if self._arriving.rows:
            self._arrived.update(adopted)
            self._arriving.update(dict.fromkeys(self._arriving.rows))

    def _has_seen(self, file: Incoming, present: Entry) -> bool:
        """Whether the job started from the version that it is about to replace."""
        if file.before is None or file.before.how == "left" or present.kind == "folder":
            return False
        arrived = self._arrived.rows.get(file.path)
        if arrived and arrived.relayed and file.before.home == arrived.entry:
            return present == arrived.hides
        return present == file.before.home

    def _is_same(self, file: Incoming, present: Entry) -> bool:
        if (present.kind, present.size, present.target) != (
            file.entry.kind,
            file.entry.size,
            file.entry.target,
        ):
            return False
        filecmp.clear_cache()
        target = join(self.path, file.path)
        return present.kind != "file" or filecmp.cmp(file.draft, target, shallow=False)

    def _replace(self, file: Incoming, present: Entry | None) -> Entry | None:
        target = join(self.path, file.path)
        # A script that renames a new file onto a link replaces the link, and not what it leads to.
        in_place = file.before is not None and file.before.copy.inode == file.entry.inode
        is_file = present is not None and present.kind == file.entry.kind == "file"
        if in_place and is_file and os.path.islink(target):
            target = os.path.realpath(target)  # as a script that ran here would have written it
        elif file.entry.kind == "folder" and os.path.lexists(target):
            os.unlink(target)
        return put_in_place(file.draft, file.entry, target)

    def _move_aside(
        self,
        path: str,
        ours: Arrived | None,
        origin: Origin,
        changes: dict[str, Arrived | None],
        landed: Landed,
    ) -> None:
        if ours:
            name = self._free_name(f"{path}.from-{ours.origin}", ours.origin, ours.job)
        else:
            name = self._free_name(f"{path}.before-job-{origin.job.rpartition('-')[2]}", "", "")
        move(join(self.path, path), join(self.path, name))
        if ours:
            changes[name] = ours._replace(entry=entry_at(join(self.path, name), False))
        landed.other_versions.append(name)

    def _free_name(self, wanted: str, copy: str, job: str) -> str:
        """A name that is unused, or that has an older version from the same job and copy."""
        names = (f"{wanted}.{n}" if n > 1 else wanted for n in itertools.count(1))
        return next(
            name
            for name in names
            if not os.path.lexists(join(self.path, name)) or self._is_from(name, copy, job)
        )

    def _is_from(self, path: str, copy: str, job: str) -> bool:
        arrived = self._arrived.rows.get(path)
        if arrived is None or (arrived.origin, arrived.job) != (copy, job):
            return False
        return arrived.entry == entry_at(join(self.path, path), False)

    def _drop_own_older_version(
        self, path: str, origin: Origin, changes: dict[str, Arrived | None]
    ) -> None:
        for name in (f"{path}.from-{origin.copy}", f"{path}.unfinished-{origin.copy}"):
            if self._is_from(name, origin.copy, origin.job):
                os.unlink(join(self.path, name))
                changes[name] = None

    def _drop_our_links_above(self, path: str, changes: dict[str, Arrived | None]) -> None:
        """A link that came from a node must not lead later files out of the folder."""
        while path := path.rpartition("/")[0]:
            arrived = changes[path] if path in changes else self._arrived.rows.get(path)
            if arrived and arrived.entry and arrived.entry.kind == "link":
                if arrived.entry == entry_at(join(self.path, path), False):
                    os.unlink(join(self.path, path))
                changes[path] = None

    def _drop_relayed_links(self, path: str, changes: dict[str, Arrived | None]) -> None:
        """At the path and above it, outermost first. All the relay's links came from nodes."""
        for each in itertools.accumulate(path.split("/"), join):
            if os.path.islink(join(self.relay, each)):
                os.unlink(join(self.relay, each))
                changes[each] = None


def _is_unfinished(file: Incoming) -> bool:
    """Nobody knows that an archive's writer has raised an error, but its end is missing."""
    if file.entry.kind != "file":
        return False
    is_checkpoint = file.path.endswith((".pt", ".pth", ".ckpt", ".bin", ".npz", ".tar", ".keras"))
    return file.interrupted or (is_checkpoint and is_whole_zip(file.draft) is False)


def _is_best_there_is(
    file: Incoming, present: Entry | None, ours: Arrived | None, origin: Origin
) -> bool:
    """Whether a file that was cut short may have its name. No rank of its job will read it."""
    if not origin.ended or (ours and ours.job == origin.job):
        return False
    return present is None or ends_with_newline(file.draft)


def _may_replace_unseen(file: Incoming, present: Entry, origin: Origin) -> bool:
    """A file that was never sent, such as last week's ignored model, and is not being edited."""
    was_sent = file.before is not None and file.before.how != "left"
    return not was_sent and present.kind == "file" and present.ctime < origin.since
