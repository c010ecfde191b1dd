"""python -m clustersession.controller FOLDER EPOCH

Standard output is closed as soon as clients can connect, or another controller has won.
"""

import asyncio
import functools
import gc
import os
import sys
import traceback
from pathlib import Path

from clustersession.controller.controller import Controller
from clustersession.controller.server import serve
from clustersession.controller.upkeep import Upkeep
from clustersession.history import takeover
from clustersession.history.sessions import Owner, SessionFolder
from clustersession.history.writer import StorageError
from clustersession.host import daemon
from clustersession.host.libraries import add_bundled_libraries
from clustersession.host.tasks import TaskOwner
from clustersession.model.commands import Stop
from clustersession.model.debug import log_and_ignore
from clustersession.protocol.requests import Submit

_ABANDONED = Submit("abandoned", Stop())
_STOPPING_SECONDS = 10.0  # to finish a stop, when told to leave in the middle of one


async def stop_if_abandoned(folder: SessionFolder, controller: Controller) -> None:
    """Only a start can be abandoned, and the client that did so may be gone."""
    while not folder.is_abandoned:
        await asyncio.sleep(1)
    controller.submit(_ABANDONED)


async def control(folder: SessionFolder, owner: Owner) -> None:
    controller = Controller(folder, owner)
    with log_and_ignore(OSError):
        folder.reserve_ending()
    upkeep = Upkeep(folder, owner, functools.partial(serve, controller))

    def leave() -> None:
        with log_and_ignore(*StorageError):
            controller.recorder.commit()
        upkeep.leave()

    def leave_soon() -> None:
        delay = _STOPPING_SECONDS if controller.state.stopping else 0
        asyncio.get_running_loop().call_later(delay, leave)

    daemon.leave_on_signals(leave_soon)
    takeover.watch_for_successor(folder, owner, controller.step_down)
    upkeep.open_for_clients()
    if folder.is_abandoned and not controller.writer.state():  # before any node is asked for
        controller.submit(_ABANDONED)
    tasks = TaskOwner()
    tasks.start(stop_if_abandoned(folder, controller))
    try:
        await controller.run()
    except Exception:
        traceback.print_exc()
        os._exit(1)  # as if killed: a task that is cancelled would give up what it has asked for
    Path(owner.socket).unlink(missing_ok=True)
    with log_and_ignore(*StorageError):
        controller.writer.close()
    folder.end(controller.snapshot())
    os._exit(0)  # clients that are cut off by this go on with the stored history


def main() -> None:
    daemon.detach()
    add_bundled_libraries(first=True)  # on a login host
    folder = SessionFolder(Path(sys.argv[1]))
    os.chdir(folder.path)
    # A decision makes tens of objects for each node, which would set off a pause for all the rest.
    gc.freeze()
    gc.set_threshold(50_000)
    owner = folder.claim(int(sys.argv[2]))
    if owner and not folder.final_snapshot():
        takeover.wait_for_predecessor(folder)
        asyncio.run(control(folder, owner))


main()
