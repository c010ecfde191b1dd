"""Waiting for an attempt's store to open."""

import socket
import time
from collections.abc import Callable


def wait_for_store(
    address: str, port: int, seconds: float, give_up: Callable[[], bool] = lambda: False
) -> bool:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds and not give_up():
        try:
            socket.create_connection((address, port), timeout=0.5).close()
        except OSError:
            time.sleep(min(0.1, 0.001 + waited / 20))
        else:
            return True
    return False
