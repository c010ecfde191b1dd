"""Room set aside in the node's folder, so that ranks can start again when its disk is full."""

import os
import shutil

from clustersession.model.debug import log_and_ignore

RESERVE_BYTES = 1 << 20
_START_BYTES = 32 << 10  # for a rank's folder, its launch file and the pid file


class Reserve:
    def __init__(self, folder: str) -> None:
        self._folder, self._path = folder, f"{folder}/reserved"
        self._size = 0
        self.refill()

    def refill(self) -> None:
        if not os.path.exists(self._path):
            self._size = 0
        with log_and_ignore(OSError):
            if self._size < RESERVE_BYTES and self._free() > 2 * RESERVE_BYTES:
                with open(self._path, "wb") as file:
                    file.write(os.urandom(RESERVE_BYTES))  # zeros may take no room
                self._size = RESERVE_BYTES

    def make_room(self, ranks: int = 1, size: int = 0) -> None:
        """Free only as much as is needed, since whatever filled the disk may take the rest."""
        with log_and_ignore(OSError):
            if (lacking := ranks * _START_BYTES + size - self._free()) > 0:
                self._size = max(0, self._size - lacking)
                os.truncate(self._path, self._size)

    def _free(self) -> int:
        return shutil.disk_usage(self._folder).free
