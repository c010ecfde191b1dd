"""The gateway's far end, on the login host: joins each channel to the controller's socket."""

import asyncio
import os
import shutil
import socket
import sys
import threading
from dataclasses import replace
from pathlib import Path

from clustersession.client.connection import Connection
from clustersession.history import sessions
from clustersession.history.sessions import SessionFolder, SessionRecord
from clustersession.host.folders import is_private, private_folder
from clustersession.host.temp_files import TempFiles
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.protocol import frames
from clustersession.protocol.gateway import Carried, Dismiss, Ended, Hosted
from clustersession.protocol.requests import Refused
from clustersession.transport.own_bundle import OwnBundle, base_folder

_sending = threading.Lock()


def serve() -> None:
    home = Path(
        os.environ.get("CLUSTERSESSION_HOME") or Path.home() / ".local/state/clustersession"
    )
    folder = sessions.host(home, _for_here(frames.read(SessionRecord, sys.stdin.buffer)))
    _send(Hosted(str(folder.path), str(private_folder(home / "copies"))))
    bundle = OwnBundle(TempFiles(base_folder()))
    channels: dict[int, socket.socket | None] = {}
    with log_and_ignore(EOFError):
        while not isinstance(carried := frames.read(Carried | Dismiss, sys.stdin.buffer), Dismiss):
            if carried.data and carried.channel not in channels:
                channels[carried.channel] = _open(folder, carried.channel, bundle)
            _pass_on(channels.get(carried.channel), carried.data)
            if not carried.data:
                channels.pop(carried.channel, None)
        shutil.rmtree(folder.path, ignore_errors=True)
    os._exit(0)


def _for_here(record: SessionRecord) -> SessionRecord:
    settings = {**record.spec.settings, "login": None}
    if not os.path.exists(settings.get("config") or ""):  # it told the laptop how to get here
        settings["config"] = None
    return replace(record, spec=replace(record.spec, login=None, settings=settings))


def _open(folder: SessionFolder, channel: int, bundle: OwnBundle) -> socket.socket | None:
    try:
        while (controller := _connect(folder)) is None and not folder.final_snapshot():
            bundle.restore_all(thorough=True)  # a new controller runs from it
            asyncio.run(_revive(Connection(folder)))
    except ClusterError as error:
        _send(Carried(channel, frames.pack(Refused(str(error), bad_input=False))))
        return None
    if controller is None:
        _send(Carried(channel, frames.pack(Ended())))
    else:
        threading.Thread(target=_carry_back, args=(controller, channel), daemon=True).start()
    return controller


async def _revive(connection: Connection) -> None:
    """A gateway comes to another login host than before only when it was told to take over."""
    await connection.take_over()
    await connection.snapshot()  # this starts a controller, if there is none


def _connect(folder: SessionFolder) -> socket.socket | None:
    owner, controller = folder.owner(), socket.socket(socket.AF_UNIX)
    is_ours = owner and owner.is_here and is_private(Path(owner.socket).parent)
    if owner and is_ours and controller.connect_ex(owner.socket) == 0:
        return controller
    controller.close()
    return None


def _pass_on(controller: socket.socket | None, data: bytes) -> None:
    with log_and_ignore(OSError):
        if controller and data:
            controller.sendall(data)
        elif controller:
            controller.shutdown(socket.SHUT_RDWR)


def _carry_back(controller: socket.socket, channel: int) -> None:
    with controller, log_and_ignore(OSError):
        while data := controller.recv(1 << 18):
            _send(Carried(channel, data))
    _send(Carried(channel, b""))


def _send(message: object) -> None:
    with _sending, log_and_ignore(BrokenPipeError):
        sys.stdout.buffer.write(frames.pack(message))
        sys.stdout.buffer.flush()
