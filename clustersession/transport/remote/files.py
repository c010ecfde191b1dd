"""Lists, reads and writes files. A file appears whole or not at all."""

import errno
import glob
import hashlib
import json
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from clustersession.host.folders import open_privately
from clustersession.model.debug import log_and_ignore
from clustersession.protocol.operations import (
    Digest,
    Digests,
    Entry,
    FileListing,
    Look,
    Piece,
    Pieces,
    Read,
    Settle,
    Survey,
    Write,
)

_BATCH_BYTES = 4 << 20


def look(operation: Look) -> FileListing:
    root = _root(operation.root)
    return FileListing(tuple(filter(None, (entry_at(root, path) for path in operation.paths))))


def survey(operation: Survey) -> FileListing:
    root = _root(operation.root)
    since = os.stat(operation.newer_than).st_mtime_ns if operation.newer_than else 0
    paths = [
        os.path.normpath(path)
        for pattern in operation.patterns
        for path in ([pattern] if (root / pattern).exists() else glob.glob(pattern, root_dir=root))
    ]
    found = {entry.path: entry for path in paths for entry in walk(root, path)}
    return FileListing(tuple(entry for entry in found.values() if entry.changed >= since))


def walk(root: Path, path: str, skip: Callable[[Entry], bool] = lambda _: False) -> Iterator[Entry]:
    """`path` itself is followed if it is a link."""
    entry = entry_at(root, path)
    if entry and not (root / path).is_dir():
        yield entry
    elif entry:
        yield Entry(path, "folder", changed=entry.changed)
        for name in sorted(os.listdir(root / path)):
            child = entry_at(root, os.path.normpath(os.path.join(path, name)))
            if child and not skip(child):
                yield from walk(root, child.path, skip) if child.kind == "folder" else [child]


def entry_at(root: Path, path: str) -> Entry | None:
    """A link to a file counts as that file. Sockets and devices count as nothing."""
    whole = root / path
    try:
        if whole.is_symlink() and not whole.is_file():
            return Entry(path, "link", changed=whole.lstat().st_mtime_ns, target=os.readlink(whole))
        found = whole.stat()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    if stat.S_ISDIR(found.st_mode):
        return Entry(path, "folder", changed=found.st_mtime_ns)
    if not stat.S_ISREG(found.st_mode):
        return None
    return Entry(
        path, "file", found.st_size, found.st_mtime_ns, found.st_ino, found.st_mode & 0o777
    )


def digest(operation: Digest) -> Digests:
    return Digests(tuple(_digest_of(_root(operation.root) / path) for path in operation.paths))


class Reader:
    """A file stays open between its pieces, so that it can be replaced or removed meanwhile."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None

    def read(self, operation: Read) -> Pieces:
        pieces, room, offset = [], _BATCH_BYTES, operation.offset
        for finished, entry in enumerate(operation.entries):
            data = b""
            with log_and_ignore(FileNotFoundError):  # removed since it was listed
                if entry.kind == "file":
                    data = self._next_bytes(_root(operation.root) / entry.path, offset, room)
                pieces.append(Piece(entry, offset, data, last=len(data) < room))
            room, offset = room - len(data), 0
            if room == 0:
                return Pieces(tuple(pieces), finished)
        return Pieces(tuple(pieces), len(operation.entries))

    def _next_bytes(self, path: Path, offset: int, most: int) -> bytes:
        if self._file is None or offset == 0:
            self._file = path.open("rb")
        data = self._file.read(most)
        if len(data) < most:
            self._file.close()
        return data


def write(operation: Write) -> FileListing:
    for piece in operation.pieces:
        entry = piece.entry
        if os.path.isabs(entry.path) or ".." in Path(entry.path).parts:
            raise OSError(errno.EINVAL, f"It lies outside {operation.root}", entry.path)
        path = _root(operation.root) / entry.path
        (path if entry.kind == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
        if entry.kind != "folder":
            _write_piece(piece, path, path.with_name(f".{operation.token}.part"))
    return FileListing()


def settle(operation: Settle) -> FileListing:
    root, manifest = _root(operation.root), Path(operation.manifest)
    earlier = json.loads(manifest.read_text()) if manifest.exists() else []
    for path in sorted(set(earlier) - set(operation.paths), reverse=True):
        with log_and_ignore(OSError):  # a folder stays if a job has put something in it
            (os.rmdir if stat.S_ISDIR(os.lstat(root / path).st_mode) else os.unlink)(root / path)
    manifest.write_text(json.dumps(operation.paths))
    Path(operation.stamp).touch()
    return FileListing()


def _write_piece(piece: Piece, path: Path, draft: Path) -> None:
    entry = piece.entry
    try:
        if entry.kind == "link":
            draft.symlink_to(entry.target)
        else:
            with open(draft, "ab" if piece.offset else "wb", opener=open_privately) as file:
                file.write(piece.data)
            if piece.last:
                draft.chmod(entry.mode)
                os.utime(draft, ns=(entry.changed, entry.changed))
        if piece.last:
            draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def _digest_of(path: Path) -> str:
    hashed = hashlib.sha256()
    with log_and_ignore(FileNotFoundError), path.open("rb") as file:
        while block := file.read(1 << 20):
            hashed.update(block)
    return hashed.hexdigest()


def _root(root: str) -> Path:
    return Path(root).expanduser()
