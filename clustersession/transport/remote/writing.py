"""Writes files. Each is a draft first, and appears at its path whole or not at all."""

import errno
import json
import os
import secrets
import shutil
import time

from clustersession.host import open_files
from clustersession.model.debug import log_and_ignore
from clustersession.protocol.operations import (
    Entry,
    Install,
    Manifest,
    MarkCopy,
    Marked,
    NoteEnvFiles,
    OpenDrafts,
    Remove,
    Row,
    WriteChunks,
)
from clustersession.transport.remote.scanning import OWN_PREFIX, entry_at, is_marked, join

_OWNER_ACCESS = 0o600  # a draft keeps it, so that a later try can open it again
_BLOCK_BYTES = 1 << 20


def open_drafts(operation: OpenDrafts) -> Manifest:
    root, wanted = os.path.expanduser(operation.root), set(operation.names)
    if not wanted:
        shutil.rmtree(root, ignore_errors=True)
        return Manifest()
    try:
        os.makedirs(root, 0o700, exist_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.path.dirname(root)) from None
    present = set(os.listdir(root))
    for name in present - wanted:
        os.unlink(f"{root}/{name}")
    return Manifest({name: entry_at(f"{root}/{name}", False) for name in present & wanted})


def write_chunks(operation: WriteChunks) -> Manifest:
    root, data = os.path.expanduser(operation.root), memoryview(operation.data)
    errors = {}
    for name, offset, length, row in operation.chunks:
        try:
            _write_chunk(f"{root}/{name}", offset, data[:length], Entry(*row))
        except OSError as error:
            errors[name] = str(error.strerror)
            with log_and_ignore(OSError):  # on a full disk, smaller files may still fit
                os.unlink(f"{root}/{name}")
        data = data[length:]
    return Manifest(errors=errors)


def install(operation: Install) -> Manifest:
    root, drafts = os.path.expanduser(operation.root), os.path.expanduser(operation.drafts)
    rows, errors = {}, {}
    for path, name, row in operation.items:
        try:
            target = checked_path(root, path)
            if _is_as_expected(target, operation.expected.get(path), path in operation.expected):
                rows[path] = put_in_place(f"{drafts}/{name}", Entry(*row), target)
        except OSError as error:
            errors[path] = str(error.strerror)
    return Manifest(rows, errors)


def remove(operation: Remove) -> Manifest:
    root = os.path.expanduser(operation.root)
    for path in sorted(operation.expected, reverse=True):  # a folder comes after its content
        row = operation.expected[path]
        with log_and_ignore(OSError):
            target = checked_path(root, path)
            if _is_as_expected(target, row, row is not None):
                (os.rmdir if row and Entry(*row).kind == "folder" else os.unlink)(target)
    return Manifest()


def mark_copy(operation: MarkCopy) -> Marked:
    root = os.path.expanduser(operation.root)
    was_whole = is_marked(root)
    os.makedirs(root, exist_ok=True)
    if not was_whole:
        # It is older than any file in the copy, so a cleaner of old files takes it first.
        with open(open_files.note_beside(root, "copy"), "w") as mark:
            os.utime(mark.fileno(), (time.time(), 0))
    for record in open_files.save_records(root) if operation.forget_saves else ():
        with log_and_ignore(FileNotFoundError):
            os.unlink(record)
    return Marked(was_whole)


def note_env_files(operation: NoteEnvFiles) -> Manifest:
    with open(open_files.note_beside(os.path.expanduser(operation.root), "env"), "w") as note:
        json.dump(operation.rows, note)
    return Manifest()


def remove_noted_env_files(copy: str) -> None:
    """The copy's mark goes with them, so that a controller that returns sends them again."""
    with log_and_ignore(OSError, ValueError), open(open_files.note_beside(copy, "env")) as note:
        remove(Remove(copy, json.load(note)))
        os.unlink(note.name)
        os.unlink(open_files.note_beside(copy, "copy"))


def checked_path(root: str, path: str) -> str:
    """The path comes from another host's listing, which must not reach outside the folder."""
    if path.startswith("/") or ".." in path.split("/"):
        raise OSError(errno.EINVAL, f"It lies outside {root}", path)
    return join(root, path)


def put_in_place(draft: str, entry: Entry, target: str) -> Entry | None:
    """Returns what is at the target now."""
    if entry.kind == "folder":
        os.makedirs(target, exist_ok=True)
        return entry
    if entry.kind == "link":
        os.makedirs(os.path.dirname(target), exist_ok=True)
        draft = _beside(target)
        os.symlink(entry.target, draft)
    elif entry.mode & _OWNER_ACCESS != _OWNER_ACCESS:
        os.chmod(draft, entry.mode)
    if not ("tfevents" in os.path.basename(target) and _append_news(draft, entry, target)):
        move(draft, target)
    return entry_at(target, False)


def _append_news(draft: str, entry: Entry, target: str) -> bool:
    """TensorBoard keeps an event file open, and would never see one that took its place."""
    present = entry_at(target, False)
    if not (present and present.kind == entry.kind == "file" and os.access(target, os.W_OK)):
        return False
    with open(draft, "rb") as new, open(target, "rb") as old:
        while block := old.read(_BLOCK_BYTES):
            if new.read(len(block)) != block:
                return False
        try:
            with open(target, "ab") as end:
                shutil.copyfileobj(new, end)
        except OSError:  # as on a full disk. It must not look as if the user had changed it
            os.truncate(target, present.size)
            os.utime(target, ns=(present.mtime, present.mtime))
            raise
    os.utime(target, ns=(entry.mtime, entry.mtime))
    os.unlink(draft)
    return True


def move(source: str, target: str) -> None:
    try:
        os.replace(source, target)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        nearer = shutil.copy2(source, _beside(target), follow_symlinks=False)
        os.replace(nearer, target)
        os.unlink(source)


def _write_chunk(path: str, offset: int, data: memoryview, entry: Entry) -> None:
    if offset == 0 and entry.size > len(data):
        _require_room(os.path.dirname(path), entry.size)
    descriptor = os.open(path, os.O_WRONLY | (0 if offset else os.O_CREAT), _OWNER_ACCESS)
    try:
        if offset and offset > os.fstat(descriptor).st_size:
            # An earlier chunk could not be read, and a resumed try would not notice the hole.
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        while data:
            written = os.pwrite(descriptor, data, offset)
            data, offset = data[written:], offset + written
        if offset == entry.size:
            with log_and_ignore(PermissionError):  # some file systems keep no modes
                os.fchmod(descriptor, entry.mode | _OWNER_ACCESS)
            os.utime(descriptor, ns=(entry.mtime, entry.mtime))
    finally:
        os.close(descriptor)


def _require_room(folder: str, size: int) -> None:
    """A fetch is tried again and again, and must not fill the disk each time."""
    disk = os.statvfs(folder)
    if disk.f_blocks and disk.f_bfree * disk.f_frsize < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _is_as_expected(target: str, row: Row, is_checked: bool) -> bool:
    if not is_checked or (found := entry_at(target, False)) is None:
        return True
    return row is not None and found == Entry(*row)


def _beside(target: str) -> str:
    return f"{os.path.dirname(target)}/{OWN_PREFIX}{secrets.token_hex(6)}"
