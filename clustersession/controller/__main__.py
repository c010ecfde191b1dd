"""python -m clustersession.controller FOLDER EPOCH

Standard output is closed as soon as clients can connect, or another controller has won.
"""

import asyncio
import contextlib
import functools
import os
import resource
import signal
import sys
from pathlib import Path

from clustersession.controller.controller import Controller
from clustersession.controller.server import serve
from clustersession.history.sessions import Owner, SessionFolder
from clustersession.history.writer import StorageError
from clustersession.model.commands import Stop
from clustersession.wire.requests import Submit


async def control(folder: SessionFolder, owner: Owner) -> None:
    controller = Controller(folder, owner)
    with contextlib.suppress(OSError):
        folder.reserve_ending()
    address = Path(owner.socket)
    address.unlink(missing_ok=True)
    await asyncio.start_unix_server(functools.partial(serve, controller), address, backlog=1024)
    stop = Submit("terminated", Stop())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, controller.submit, stop)
    os.dup2(2, 1)
    await controller.run()
    address.unlink()
    with contextlib.suppress(*StorageError):
        controller.writer.close()
    folder.end(controller.snapshot())
    os._exit(0)  # clients that are cut off by this go on with the stored history


def main() -> None:
    if os.fork():  # so that the client has no child to reap, and its end cannot be ours
        os._exit(0)
    folder = SessionFolder(Path(sys.argv[1]))
    owner = folder.claim(int(sys.argv[2]))
    if owner is None or folder.final_snapshot():
        return
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    asyncio.run(control(folder, owner))


main()
