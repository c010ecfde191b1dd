"""Moves the bytes of files into drafts on another host. A try that is cut short is resumed.

A draft's name stands for one version of one file, so its length says where to go on.
"""

import asyncio
import hashlib
import os
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from clustersession.files.hosts import Location, entries_of, raise_for
from clustersession.protocol.operations import (
    FOLDER,
    Chunks,
    Digest,
    Entry,
    Install,
    Manifest,
    OpenDrafts,
    ReadChunks,
    WriteChunks,
)
from clustersession.transport.remote.reading import CHANGED
from clustersession.transport.remote.scanning import OWN_PREFIX

_BATCH_BYTES = 512 << 10  # larger buffers cost a page fault for each page
_BATCH_FILES = 500
_TRIES = 4
_BATCHES_AHEAD = 8  # this bounds the memory, and hides the link's latency


class _Chunk(NamedTuple):
    path: str
    offset: int
    length: int
    entry: Entry


@dataclass
class Copied:
    entries: dict[str, Entry] = field(default_factory=dict)  # as they now are at the target
    unreadable: dict[str, str] = field(default_factory=dict)  # why, by path
    unwritable: dict[str, str] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)  # at the source, since they were listed

    def raise_errors(self, source: str, target: str) -> None:
        raise_for(source, self.unreadable)
        raise_for(target, self.unwritable)

    def has_failed(self, path: str) -> bool:
        return path in self.changed or path in self.unreadable or path in self.unwritable


def draft_name(path: str, entry: Entry) -> str:
    version = f"{path}\0{entry.size} {entry.mtime} {entry.ctime} {entry.inode}"
    return hashlib.blake2b(os.fsencode(version), digest_size=12).hexdigest()


def drafts_in(folder: Location, owner: str) -> Location:
    """Each transfer that may run beside another needs an `owner` of its own."""
    return folder / f"{OWN_PREFIX}drafts-{owner}"


async def write_drafts(
    source: Location,
    drafts: Location,
    entries: Mapping[str, Entry],
    copied: Copied,
    strict: bool = True,
) -> AsyncIterator[list[str]]:
    """Yields the paths whose drafts are complete, in their order. Failures go to `copied`."""
    names = {path: draft_name(path, e) for path, e in entries.items() if e.kind == "file"}
    begun: dict[str, Entry] = {}
    if names:
        opened = await drafts.host.call(OpenDrafts(drafts.path, tuple(names.values())))
        begun = entries_of(opened.rows)
    offsets = {path: begun[name].size for path, name in names.items() if name in begun}
    reading: deque[list[_Chunk]] = deque()
    batches = _batches(entries, offsets, copied)
    writing: list[list[_Chunk]] = []
    while True:
        while len(reading) < _BATCHES_AHEAD and (batch := next(batches, None)):
            source.host.send(ReadChunks(source.path, [c for c in batch if c.path in names], strict))
            reading.append(batch)
        batch = reading.popleft() if reading else []
        read: Chunks | None = await source.host.receive() if batch else None
        # The caller may use the target's link, so no answer may be outstanding at a yield.
        ended = [c.path for each in writing for c in each if c.offset + c.length == c.entry.size]
        while writing and (ended or read is None or len(writing) >= _BATCHES_AHEAD):
            answer: Manifest = await drafts.host.receive()
            for chunk in writing.pop(0):
                if why := answer.errors.get(names.get(chunk.path, "")):
                    copied.unwritable.setdefault(chunk.path, why)
        if ended:
            yield [path for path in ended if not copied.has_failed(path)]
        if read is None:
            return
        chunks = _readable([chunk for chunk in batch if chunk.path in names], read, copied)
        named = [chunk._replace(path=names[chunk.path]) for chunk in chunks]
        drafts.host.send(WriteChunks(drafts.path, named, read.data))
        writing.append(batch)


async def remove_drafts(drafts: Location) -> None:
    await drafts.host.call(OpenDrafts(drafts.path, ()))


async def copy_entries(
    source: Location,
    target: Location,
    entries: Mapping[str, Entry],
    owner: str,
    expected: Mapping[str, Entry | None] | None = None,
) -> Copied:
    """With `expected`, a path that has changed at the target meanwhile is left alone.

    A file that changes at the source is copied again. One that never stands still, as a log may
    not, is in the end copied as far as it has got.
    """
    copied = Copied()
    for tries_left in reversed(range(_TRIES)):
        copied.changed.clear()
        if entries:
            await _copy_once(source, target, entries, owner, expected, copied, tries_left > 0)
        if not copied.changed:
            break
        now = await source.stat(*copied.changed)
        entries = {path: entry._replace(mode=entries[path].mode) for path, entry in now.items()}
    for path in entries.keys() & copied.changed:
        copied.unreadable[path] = "it changed whenever it was being copied"
    return copied


async def _copy_once(
    source: Location,
    target: Location,
    entries: Mapping[str, Entry],
    owner: str,
    expected: Mapping[str, Entry | None] | None,
    copied: Copied,
    strict: bool,
) -> None:
    is_one_file = "." in entries and entries["."].kind != "folder"
    drafts = drafts_in(target / ".." if is_one_file else target, owner)
    async for paths in write_drafts(source, drafts, entries, copied, strict):
        items = [(path, draft_name(path, entries[path]), entries[path]) for path in paths]
        guards = {} if expected is None else {path: expected.get(path) for path in paths}
        if items:
            answer = await target.host.call(Install(target.path, drafts.path, items, guards))
            copied.entries.update(entries_of(answer.rows))
            copied.unwritable.update(answer.errors)
    await remove_drafts(drafts)


async def same_content(
    one: Location, ours: Mapping[str, Entry], other: Location, theirs: Mapping[str, Entry]
) -> set[str]:
    """Those of `ours` that need no copying."""
    same, unsure = set(), []
    for path, entry in ours.items():
        found = theirs.get(path)
        if found is None or _outline(found) != _outline(entry):
            continue
        if entry.kind == "file" and entry.size and found != entry:
            unsure.append(path)
        else:
            same.add(path)
    if unsure:
        asked = (side.host.call(Digest(side.path, tuple(unsure))) for side in (one, other))
        first, second = await asyncio.gather(*asked)
        compared = zip(unsure, first.digests, second.digests, strict=True)
        same.update(path for path, a, b in compared if a is not None and a == b)
    return same


async def copy_differing(
    source: Location, target: Location, entries: Mapping[str, Entry], owner: str
) -> Copied:
    """Raises FileError if a file cannot be read or written."""
    there = await target.stat(*entries)
    same = await same_content(source, entries, target, there)
    differing = {path: entry for path, entry in entries.items() if path not in same}
    copied = await copy_entries(source, target, differing, owner)
    copied.raise_errors(source.path, target.path)
    copied.entries.update({path: there[path] for path in same})
    return copied


async def copy_tree(source: Location, target: Location, owner: str) -> Location | None:
    """Copy a file or a folder, and say where it went. None if there is none."""
    entries = await source.list()
    if not entries:
        return None
    target = await target_for(source, entries, target)
    await copy_differing(source, target, entries, owner)
    return target


async def target_for(source: Location, entries: Mapping[str, Entry], target: Location) -> Location:
    """As with `cp`, a file that is copied onto a folder goes into it."""
    there = (await target.stat(".")).get(".")
    if entries.get(".", FOLDER).kind == "file" and there and there.kind != "file":
        return target / os.path.basename(source.path)
    return target


def _batches(
    entries: Mapping[str, Entry], offsets: Mapping[str, int], copied: Copied
) -> Iterator[list[_Chunk]]:
    batch: list[_Chunk] = []
    room = _BATCH_BYTES
    for path, entry in entries.items():
        offset = min(offsets.get(path, 0), entry.size)
        while not copied.has_failed(path):
            length = min(entry.size - offset, room)
            batch.append(_Chunk(path, offset, length, entry))
            offset, room = offset + length, room - length
            if room == 0 or len(batch) == _BATCH_FILES:
                yield batch
                batch, room = [], _BATCH_BYTES
            if offset == entry.size:
                break
    if batch:
        yield batch


def _readable(chunks: list[_Chunk], read: Chunks, copied: Copied) -> list[_Chunk]:
    for index, why in read.errors.items():
        if why == CHANGED:
            copied.changed.add(chunks[index].path)
        else:
            copied.unreadable[chunks[index].path] = why
    return [chunk for index, chunk in enumerate(chunks) if index not in read.errors]


def _outline(entry: Entry) -> tuple[object, ...]:
    return entry.kind, entry.size, entry.mode, entry.target
