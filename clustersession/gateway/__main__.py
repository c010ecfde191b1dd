"""python -m clustersession.gateway FOLDER EPOCH, which clients take for the controller."""

import asyncio
import os
import sys
from pathlib import Path

from clustersession.controller.upkeep import Upkeep
from clustersession.gateway.gateway import Gateway
from clustersession.history.sessions import Owner, SessionFolder
from clustersession.history.takeover import watch_for_successor
from clustersession.host import daemon
from clustersession.model import debug


async def stand_in(folder: SessionFolder, owner: Owner) -> None:
    if debug.is_wanted():
        debug.log_to(debug.file_handler(folder.debug_log))
    gateway = Gateway(folder)
    watch_for_successor(folder, owner, lambda: os._exit(0))
    upkeep = Upkeep(folder, owner, gateway.serve)
    daemon.leave_on_signals(upkeep.leave)
    upkeep.open_for_clients()
    await gateway.run()
    Path(owner.socket).unlink(missing_ok=True)
    os._exit(0)


def main() -> None:
    daemon.detach()
    folder = SessionFolder(Path(sys.argv[1]))
    owner = folder.claim(int(sys.argv[2]))
    if owner and not folder.final_snapshot():
        asyncio.run(stand_in(folder, owner))


main()
