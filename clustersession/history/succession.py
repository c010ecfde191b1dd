"""How a session passes to a controller on another host, which cannot see whether the last is dead.

The last one looks for a successor twice a second, and says when it has left. If it says nothing it
may only be frozen, so its successor works on copies of the files that it has open.
"""

import asyncio
import contextlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from clustersession.history.sessions import Owner, SessionFolder

_LOOK_SECONDS = 0.5
_PATIENCE_SECONDS = 3.0


def watch_for_successor(folder: SessionFolder, owner: Owner, leave: Callable[[], None]) -> None:
    """A timer and not a task, so that a process that was frozen looks before any task goes on."""
    if os.path.exists(folder.owner_path(owner.epoch + 1)):
        leave()
    loop = asyncio.get_running_loop()
    loop.call_later(_LOOK_SECONDS, watch_for_successor, folder, owner, leave)


def say_farewell(folder: SessionFolder, owner: Owner) -> None:
    with contextlib.suppress(OSError):
        flush_history(folder.path)
        _farewell(folder, owner).touch()


def see_off(folder: SessionFolder, last: Owner) -> None:
    """Returns when that controller can no longer change the history."""
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while not _farewell(folder, last).exists():
        if time.monotonic() > give_up:
            for path in _open_files(folder.path):
                shutil.copy(path, draft := folder.path / "copy.new")
                draft.replace(path)
            return
        time.sleep(0.05)


def flush_history(folder: Path) -> None:
    for path in _open_files(folder):
        _flush(path)


def flush_decisions(folder: Path) -> None:
    """SQLite's commits survive our own death; with this they survive the machine's."""
    _flush(folder / "history.sqlite-wal")


def _flush(path: Path) -> None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        os.fsync(file.fileno())


def _open_files(folder: Path) -> list[Path]:
    return [*sorted(folder.glob("logs/*.log"))[-2:], *folder.glob("history.sqlite*")]


def _farewell(folder: SessionFolder, owner: Owner) -> Path:
    return folder.path / f"left-{owner.epoch}"
