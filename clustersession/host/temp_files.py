"""Our files in the temp folder, which a cleaner may age away or remove at any time."""

import asyncio
import fcntl
import functools
import logging
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from clustersession.host.folders import is_private, make_folders
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError

_BACKLOG = 1024
_CHECK_SECONDS = 0.5
_REFRESH_SECONDS = 3600.0
# Well under the day that the keenest cleaners allow. A touched module has to be compiled again.
_OLD_SECONDS = 6 * 3600.0
_log = logging.getLogger(__name__)


class FolderTaken(ClusterError):
    """Our folder was removed, and another user has made one of its name."""


def listen_at(path: str) -> socket.socket:
    """The path appears only once it takes connections, since a refusal means that we have ended."""
    listener, draft = socket.socket(socket.AF_UNIX), f"{path[:-1]}~"  # no longer than the path
    Path(draft).unlink(missing_ok=True)
    listener.bind(draft)
    listener.listen(_BACKLOG)
    os.chmod(draft, 0o600)
    os.replace(draft, path)
    return listener


class TempFiles:
    """What one process needs in `base`, our private folder, and how to make each part again."""

    def __init__(self, base: str | Path) -> None:
        self._base = Path(base)
        self._remakes: dict[str, Callable[[], object]] = {}  # a folder comes before its files
        self._contents: dict[str, IO[bytes]] = {}
        self._lock: int | None = None
        self.touched: list[str] = []  # glob patterns in `base`, for what is kept from ageing
        self.read: list[str] = []  # the same for users' files, which keep their modification times
        self._lock_base()

    def keep(self, path: str, remake: Callable[[], object]) -> None:
        self._remakes[path] = remake

    def keep_folder(self, path: str) -> None:
        self.keep(path, functools.partial(os.mkdir, path, 0o700))

    def keep_file(self, path: str) -> None:
        """Its content is kept by holding it open, which costs no memory."""
        self.drop(path)
        self._contents[path] = open(path, "rb")  # noqa: SIM115
        self.keep(path, functools.partial(self._write_again, path))

    def drop(self, path: str) -> None:
        """Stop keeping it, and whatever lies in it."""
        for kept in [each for each in self._remakes if f"{each}/".startswith(f"{path}/")]:
            del self._remakes[kept]
            if content := self._contents.pop(kept, None):
                content.close()

    def restore(self) -> bool:
        """Make again what has gone, and say whether anything had. Raises FolderTaken."""
        if not is_private(self._base):
            with log_and_ignore(OSError):
                make_folders(self._base)
            if os.path.lexists(self._base) and not is_private(self._base):
                raise FolderTaken(f"{self._base} was removed, and is no longer private")
        missing = [path for path in self._remakes if not os.path.lexists(path)]
        for path in missing:
            _log.debug("%s has gone, and is made again.", path)
            with log_and_ignore(OSError):  # the next look tries again
                self._remakes[path]()
        if missing:
            self._lock_base()
        return bool(missing)

    async def maintain(self, restore: Callable[[], object] | None = None) -> None:
        """Restore and refresh for ever. `restore` is for an owner that has more to restore."""
        await asyncio.gather(self._keep_restoring(restore or self.restore), self._keep_refreshing())

    def refresh(self) -> None:
        """Most cleaners go by the time of the last access, and some by that of the last change."""
        old = time.time() - _OLD_SECONDS
        for path in (str(self._base), *self._walk(self.touched)):
            with log_and_ignore(OSError):
                if os.lstat(path).st_mtime < old:
                    os.utime(path, follow_symlinks=False)
        for path in self._walk(self.read):
            with log_and_ignore(OSError):
                if os.lstat(path).st_atime < old and os.path.isfile(path):
                    with open(path, "rb", buffering=0) as file:
                        file.read(1)

    async def _keep_restoring(self, restore: Callable[[], object]) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            restore()

    async def _keep_refreshing(self) -> None:
        while True:
            await asyncio.to_thread(self.refresh)
            await asyncio.sleep(_REFRESH_SECONDS)

    def _walk(self, patterns: list[str]) -> Iterator[str]:
        for top in (path for pattern in patterns for path in self._base.glob(pattern)):
            yield str(top)
            for folder, folders, files in os.walk(top):
                yield from (os.path.join(folder, name) for name in (*folders, *files))

    def _lock_base(self) -> None:
        """systemd-tmpfiles passes over a locked folder, with everything in it."""
        with log_and_ignore(OSError):
            before, self._lock = self._lock, os.open(self._base, os.O_RDONLY)
            if before is not None:
                os.close(before)
            fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def _write_again(self, path: str) -> None:
        content = self._contents[path]
        content.seek(0)
        with open(f"{path}.again", "wb") as draft:
            shutil.copyfileobj(content, draft)
        os.replace(draft.name, path)
        self.keep_file(path)
