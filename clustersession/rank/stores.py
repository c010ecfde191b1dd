"""Opening an attempt's store, and waiting for it to open."""

import functools
import os
import socket
import time
from collections.abc import Callable
from typing import Any

from clustersession.model.debug import log_and_ignore
from clustersession.rank.after_import import after_import

_RENDEZVOUS = "torch.distributed.rendezvous"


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


def host_store(address: str, port: int, **options: Any) -> Any:
    """On that address alone. By itself, torch listens on every interface."""
    from torch.distributed import TCPStore

    listener = socket.create_server((address, port), backlog=socket.SOMAXCONN).detach()
    return TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener, **options
    )


def bind_scripts_store() -> None:
    """Have the script's own `init_process_group` listen on the node's cluster address alone."""
    if (address := os.environ.get("MASTER_ADDR")) and os.environ.get("RANK") == "0":

        def bind(rendezvous: Any) -> None:
            rendezvous._create_c10d_store = _bound_to(address, rendezvous._create_c10d_store)

        after_import(_RENDEZVOUS, "_create_c10d_store", bind)


def _bound_to(address: str, create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def create_bound(hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        hosts = []  # torch shares the server that this process already has on a port
        if hostname == address and rank == 0 and port:
            libuv = os.environ.get("USE_LIBUV", "1") == "1"
            with log_and_ignore(OSError):  # it is open already, or torch will say why not
                hosts.append(host_store(hostname, port, multi_tenant=True, use_libuv=libuv))
        return create(hostname, port, rank, *args, **kwargs)

    return create_bound
