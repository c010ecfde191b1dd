"""Folders on this host or another, and copying between any two by content."""

import asyncio
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.protocol import frames
from clustersession.protocol.operations import (
    Digest,
    Entry,
    Failure,
    Look,
    Operation,
    Read,
    Result,
    Settle,
    Survey,
    Write,
)
from clustersession.providers import Link
from clustersession.transport.handshake import why_ended
from clustersession.transport.remote.files import Reader
from clustersession.transport.remote.server import perform

_ENTRIES_AT_ONCE = 500


class FileError(ClusterError):
    """The host answered that it cannot be done, as opposed to not answering."""


class Hand(Protocol):
    async def do(self, operation: Operation) -> Any: ...


class OwnHand:
    def __init__(self) -> None:
        self._reader = Reader()

    async def do(self, operation: Operation) -> Any:
        return _unless_failed(await asyncio.to_thread(perform, operation, self._reader))


class FarHand:
    def __init__(self, link: Link, scratch: str) -> None:
        self._link = link
        self.scratch = scratch  # for copies of folders; it goes when the node is released

    async def do(self, operation: Operation) -> Any:
        self._link.write(frames.pack(operation))
        try:
            return _unless_failed(await frames.receive(Result, self._link.reader))
        except EOFError:
            raise await why_ended(self._link) from None


@dataclass(frozen=True)
class Place:
    hand: Hand
    root: str

    def __truediv__(self, path: str) -> "Place":
        root = path if path.startswith("~") else os.path.join(self.root, path)
        return replace(self, root=os.path.normpath(root))

    async def look(self, *paths: str) -> dict[str, Entry]:
        return {entry.path: entry for entry in (await self.hand.do(Look(self.root, paths))).entries}

    async def survey(self, *patterns: str, newer_than: str | None = None) -> tuple[Entry, ...]:
        listing = await self.hand.do(Survey(self.root, patterns or (".",), newer_than))
        entries: tuple[Entry, ...] = listing.entries
        return entries


def here(root: str | Path) -> Place:
    return Place(OwnHand(), str(root))


async def is_shared(folder: str, hand: Hand) -> bool:
    """Whether the far host sees this very folder, and not just one of the same name."""
    marker, far = Path(folder, f".clustersession-{secrets.token_hex(6)}"), Place(hand, folder)
    try:
        marker.touch()
    except OSError:  # we may only read it
        ours, theirs = await here(folder).look("."), await far.look(".")
        return bool(theirs) and ours == theirs
    try:
        return bool(await far.look(marker.name))
    finally:
        with log_and_ignore(OSError):
            marker.unlink()


async def sync(
    source: Place, target: Place, entries: Sequence[Entry], stamp: str, spared: Sequence[str] = ()
) -> int:
    """Make `target` a copy. What jobs have made there stays, and so do the `spared` paths."""
    above = [(entry, (Path(entry.path), *Path(entry.path).parents)) for entry in entries]
    wanted = [e for e, paths in above if not any(p.match(s) for s in spared for p in paths)]
    copied = await copy(source, target, wanted)
    paths = tuple(entry.path for entry in entries)
    await target.hand.do(Settle(target.root, paths, f"{target.root}.manifest", stamp))
    return copied


async def copy(source: Place, target: Place, entries: Sequence[Entry]) -> int:
    """Copy those of the entries that differ. Returns how many files that was."""
    token, copied = secrets.token_hex(6), 0
    for first in range(0, len(entries), _ENTRIES_AT_ONCE):
        left, offset = await _differing(source, target, entries[first:][:_ENTRIES_AT_ONCE]), 0
        copied += sum(entry.kind == "file" for entry in left)
        while left:
            read = await source.hand.do(Read(source.root, left, offset))
            await target.hand.do(Write(target.root, read.pieces, token))
            left = left[read.finished :]
            offset = read.pieces[-1].offset + len(read.pieces[-1].data) if left else 0
    return copied


async def copy_whole(source: Place, target: Place) -> Place | None:
    """Copy a file or a folder, and say where it went; None if there is none."""
    entries = await source.survey()
    if not entries:
        return None
    there = (await target.look(".")).get(".")
    if entries[0].kind == "file" and there and there.kind != "file":
        target /= os.path.basename(source.root)
    await copy(source, target, entries)
    return target


async def _differing(source: Place, target: Place, entries: Sequence[Entry]) -> tuple[Entry, ...]:
    there = await target.look(*(entry.path for entry in entries))
    same, unsure = set(), []
    for entry in entries:
        other = there.get(entry.path)
        if other is None or (other.kind, other.size, other.mode) != (
            entry.kind,
            entry.size,
            entry.mode,
        ):
            continue
        if entry.kind == "file" and other != entry:  # equal in inode and time, it is one file
            unsure.append(entry.path)
        elif other.target == entry.target:
            same.add(entry.path)
    if unsure:
        asked = (place.hand.do(Digest(place.root, tuple(unsure))) for place in (source, target))
        ours, theirs = await asyncio.gather(*asked)
        pairs = zip(unsure, ours.digests, theirs.digests, strict=True)
        same.update(path for path, one, other in pairs if one == other)
    return tuple(entry for entry in entries if entry.path not in same)


def _unless_failed(result: Result) -> Result:
    if isinstance(result, Failure):
        raise FileError(result.message)
    return result
