"""Keeps a DataLoader at work when a cleaner of the temp folder removes its workers' sockets.

A worker passes each tensor through the socket of multiprocessing's resource sharer. Linux still
reaches a socket whose name has gone through a descriptor of it, so that becomes its address.
"""

import os
import socket
from multiprocessing import resource_sharer
from typing import Any

from clustersession.model.debug import log_and_ignore
from clustersession.rank import channel


def keep_sockets_reachable(folder: str) -> None:
    sharer: Any = getattr(resource_sharer, "_resource_sharer", None)
    if not hasattr(sharer, "_start"):
        return
    start = sharer._start

    def start_with_lasting_address() -> None:
        channel.wait_until_restored(folder)
        start()
        with log_and_ignore(OSError, ValueError):  # its own address works until a cleaner comes
            _check_that_descriptors_lead_to_sockets(folder)
            sharer._address = _path_of(os.open(sharer._address, os.O_PATH))

    sharer._start = start_with_lasting_address


def _path_of(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _check_that_descriptors_lead_to_sockets(folder: str) -> None:
    """Raises OSError in a sandbox that lacks this, or if our /proc is closed to our own user."""
    if os.stat(f"/proc/{os.getpid()}/fd").st_uid != os.getuid():
        raise PermissionError
    path = f"{folder}/t{os.getpid()}"
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as client:
        listener.bind(path)
        listener.listen()
        descriptor = os.open(path, os.O_PATH)
        try:
            os.unlink(path)
            client.connect(_path_of(descriptor))
        finally:
            os.close(descriptor)
