"""TCP ports for programs that are told their port in advance."""

import errno
import random
import socket
from pathlib import Path

_BELOW_EPHEMERAL = range(12000, 29000)
_LISTENING = "0A"


def hold_free_port() -> socket.socket:
    """Not one that the system hands out: a program can take a minute to bind its port, and any
    outgoing connection might be given it in the meantime.
    """
    for port in random.sample(_BELOW_EPHEMERAL, 200):
        holder = socket.socket()
        try:
            holder.bind(("", port))
        except OSError:
            holder.close()
        else:
            return holder
    raise OSError(errno.EADDRINUSE, "no port is free")


def is_listening(port: int) -> bool:
    """Find out without connecting where possible, since a server may count its clients."""
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists()]
    if not tables:
        with socket.socket() as line:
            line.settimeout(0.1)
            return line.connect_ex(("127.0.0.1", port)) == 0
    return any(_lists(table, port) for table in tables)


def _lists(table: Path, port: int) -> bool:
    with table.open() as rows:
        return any(
            row.split()[1].endswith(f":{port:04X}") and row.split()[3] == _LISTENING
            for row in rows
            if f":{port:04X} " in row
        )
