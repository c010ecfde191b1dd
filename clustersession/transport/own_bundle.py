"""The installed bundle that this process runs from, if it runs from one."""

import importlib
import os
import time
from pathlib import Path
from typing import IO

from clustersession.host.temp_files import TempFiles
from clustersession.model.debug import log_and_ignore
from clustersession.transport import bootstrap

_FOLDER = Path(__file__).parents[2]
_CHECK_SECONDS = 20.0


class OwnBundle:
    """Holds the bundle's archive open, to unpack again the modules that a cleaner removes."""

    def __init__(self, files: TempFiles) -> None:
        self._files = files
        self._archive: IO[bytes] | None = None
        self._checked_at = time.monotonic()
        if _FOLDER.name.startswith("bundle-"):
            files.touched.append(_FOLDER.name)
            with log_and_ignore(OSError):
                self._archive = (_FOLDER / bootstrap.ARCHIVE).open("rb")

    def restore_all(self, thorough: bool = False) -> None:
        """Restore the process's own files, and the bundle's many only now and then."""
        damaged = self._files.restore()
        is_due = damaged or thorough or time.monotonic() > self._checked_at + _CHECK_SECONDS
        if self._archive is None or not is_due:
            return
        self._checked_at = time.monotonic()
        if not bootstrap.is_whole(str(_FOLDER)):
            with log_and_ignore(OSError):
                self._archive.seek(0)
                bootstrap.install(str(_FOLDER), self._archive.read())
            importlib.invalidate_caches()


def base_folder() -> str:
    """The private folder that holds the bundle, for a process that is known to run from one."""
    return os.path.dirname(_FOLDER)
