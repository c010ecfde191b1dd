"""Reads files, and notices one that changes while it is read."""

import hashlib
import os
from typing import BinaryIO

from clustersession.model.debug import log_and_ignore
from clustersession.protocol.operations import Chunks, Digest, Digests, Entry, ReadChunks
from clustersession.transport.remote.scanning import join

CHANGED = ""  # in place of an error's text: the file is no longer the one that was listed


def digest(operation: Digest) -> Digests:
    root = os.path.expanduser(operation.root)
    return Digests(tuple(digest_of(join(root, path)) for path in operation.paths))


def digest_of(path: str) -> str | None:
    with log_and_ignore(OSError), open(path, "rb") as file:
        hashed = hashlib.sha256()
        while block := file.read(1 << 20):
            hashed.update(block)
        return hashed.hexdigest()
    return None


class ChunkReader:
    """A file stays open between its chunks, so that it can be replaced or removed meanwhile."""

    def __init__(self) -> None:
        self._open: tuple[str, Entry, BinaryIO] | None = None

    def read(self, operation: ReadChunks) -> Chunks:
        root, parts, errors = os.path.expanduser(operation.root), [], {}
        for index, (path, offset, length, row) in enumerate(operation.chunks):
            try:
                data = self._read(join(root, path), offset, length, Entry(*row), operation.strict)
            except (FileNotFoundError, NotADirectoryError):
                data = None
            except OSError as error:
                errors[index] = str(error.strerror)
                continue
            if data is None:
                errors[index] = CHANGED
            else:
                parts.append(data)
        return Chunks(b"".join(parts), errors)

    def _read(
        self, path: str, offset: int, length: int, entry: Entry, strict: bool
    ) -> bytes | None:
        if self._open is None or self._open[:2] != (path, entry):
            self._close()
            self._open = path, entry, open(path, "rb", buffering=0)  # noqa: SIM115
        descriptor = self._open[2].fileno()
        data = os.pread(descriptor, length, offset)
        found = os.fstat(descriptor)
        if offset + length == entry.size:
            self._close()
        is_same = (found.st_size, found.st_mtime_ns) == (entry.size, entry.mtime)
        return data if (is_same or not strict) and len(data) == length else None

    def _close(self) -> None:
        if self._open:
            self._open[2].close()
            self._open = None
