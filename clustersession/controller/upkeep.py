"""Keeps a controller or a gateway within its clients' reach, until it leaves."""

import logging
import os
from pathlib import Path

from clustersession.history import takeover
from clustersession.history.sessions import Owner, SessionFolder
from clustersession.host import daemon
from clustersession.host.tasks import TaskOwner
from clustersession.host.temp_files import FolderTaken, TempFiles
from clustersession.transport.own_bundle import OwnBundle

_log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, folder: SessionFolder, owner: Owner, handler: daemon.Handler) -> None:
        self._folder, self._owner, self._handler = folder, owner, handler
        self._address = Path(owner.socket)
        self._files = TempFiles(self._address.parent)
        self._files.touched.append(f"{folder.record().id}*.sock")
        self._files.touched.append(f"{folder.record().id}*-ssh-*")
        self._bundle = OwnBundle(self._files)
        self._tasks = TaskOwner(self._leave_after)

    def open_for_clients(self) -> None:
        daemon.open_for_clients(self._handler, self._address, self._files, self._tasks)
        self._tasks.start(self._files.maintain(self._bundle.restore_all))

    def leave(self) -> None:
        """Exit and leave the nodes at work, for the controller that the next client starts."""
        self._address.unlink(missing_ok=True)
        takeover.mark_left(self._folder, self._owner)
        os._exit(0)

    def _leave_after(self, error: BaseException) -> None:
        """No client can reach us now, and the next controller finds another folder."""
        if not isinstance(error, FolderTaken):
            _log.error("The session's socket could not be kept.", exc_info=error)
        takeover.mark_left(self._folder, self._owner)
        os._exit(1)
