"""Finds a process group's TCP connections, and cuts them.

A rank that waits for a frozen or cut-off peer stays blocked through everything that torch offers.
Shutting its sockets down from another thread frees it at once.
"""

import os
import socket
import stat
from collections.abc import Collection

from clustersession.model.debug import log_and_ignore

Sockets = set[tuple[int, int]]  # descriptor and inode, since descriptors are reused


def open_sockets() -> Sockets:
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with log_and_ignore(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode):
                found.add((descriptor, status.st_ino))
    return found


def cut(sockets: Sockets, peers: Collection[str] | None) -> None:
    """Only connections, and only to `peers` if given. Gloo aborts if its listener is touched."""
    for descriptor, inode in sockets:
        with log_and_ignore(OSError):
            copy = os.dup(descriptor)
            if os.fstat(copy).st_ino != inode:
                os.close(copy)
                continue
            with socket.socket(fileno=copy) as connection:
                if connection.family not in (socket.AF_INET, socket.AF_INET6):
                    continue
                peer = connection.getpeername()[0].removeprefix("::ffff:")
                if peers is None or peer in peers:
                    connection.shutdown(socket.SHUT_RDWR)
