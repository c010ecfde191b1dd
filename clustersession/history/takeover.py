"""How a session passes to a controller on another host, which cannot see whether the last is dead.

The last one looks for a successor twice a second, and says when it has left. If it says nothing it
may only be frozen, so its successor works on copies of the files that it has open.
"""

import asyncio
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from clustersession.history.sessions import Owner, SessionFolder
from clustersession.model.debug import log_and_ignore

_LOOK_SECONDS = 0.5
_PATIENCE_SECONDS = 3.0


def watch_for_successor(folder: SessionFolder, owner: Owner, leave: Callable[[], None]) -> None:
    """A timer and not a task, so that a process that was frozen looks before any task goes on."""
    if _has_appeared(folder.owner_path(owner.epoch + 1)):
        leave()
    loop = asyncio.get_running_loop()
    loop.call_later(_LOOK_SECONDS, watch_for_successor, folder, owner, leave)


def mark_left(folder: SessionFolder, owner: Owner) -> None:
    with log_and_ignore(OSError):
        flush_history(folder.path)
        _left_marker(folder, owner).touch()


def has_left(folder: SessionFolder, owner: Owner) -> bool:
    return _has_appeared(_left_marker(folder, owner))


def wait_for_predecessor(folder: SessionFolder) -> None:
    """Returns when the latest controller of another host can no longer change the history."""
    last = next((owner for owner in folder.owners() if not owner.is_here), None)
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while last and not has_left(folder, last):
        if time.monotonic() > give_up and _replace_with_copies(folder.path):
            _left_marker(folder, last).touch()
        time.sleep(0.05)


def flush_history(folder: Path) -> None:
    for path in _open_files(folder):
        _flush(path)


def flush_decisions(folder: Path) -> None:
    """SQLite's commits survive our own death; with this they survive the machine's."""
    _flush(folder / "history.sqlite-wal")


def _replace_with_copies(folder: Path) -> bool:
    """False if a file has changed meanwhile, since the copies may then not fit each other."""
    before = _stamps(folder)
    drafts = {path: folder / f"copy-{number}.new" for number, path in enumerate(before)}
    for path, draft in drafts.items():
        shutil.copy(path, draft)
    unchanged = _stamps(folder) == before
    for path, draft in drafts.items():
        if unchanged:
            draft.replace(path)
        else:
            draft.unlink()
    return unchanged


def _stamps(folder: Path) -> dict[Path, tuple[int, int]]:
    stamps = {}
    for path in _open_files(folder):
        with path.open("rb") as file:  # opening makes NFS ask the server
            status = os.fstat(file.fileno())
        stamps[path] = (status.st_size, status.st_mtime_ns)
    return stamps


def _has_appeared(path: Path) -> bool:
    """NFS remembers for up to a minute that a name is missing, but not when listing its folder."""
    with log_and_ignore(OSError):
        return path.name in os.listdir(path.parent)
    return False


def _flush(path: Path) -> None:
    with log_and_ignore(OSError), path.open("rb") as file:
        os.fsync(file.fileno())


def _open_files(folder: Path) -> list[Path]:
    return [*sorted(folder.glob("logs/*.log"))[-2:], *folder.glob("history.sqlite*")]


def _left_marker(folder: SessionFolder, owner: Owner) -> Path:
    return folder.path / f"left-{owner.epoch}"
