"""Joins the link to a TCP port on this host, so that no SSH forwarding is needed."""

import os
import socket
import sys
import threading
from typing import Any

from clustersession.model.debug import log_and_ignore
from clustersession.protocol.operations import Tunnel


def run_tunnel(tunnel: Tunnel) -> None:
    with log_and_ignore(OSError), socket.create_connection((tunnel.host, tunnel.port)) as line:
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_inward, args=(sys.stdin.buffer, line), daemon=True).start()
        while data := line.recv(1 << 20):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    os._exit(0)


def _inward(source: Any, line: socket.socket) -> None:
    with log_and_ignore(OSError):
        while data := source.read1(1 << 20):
            line.sendall(data)
    os._exit(0)
