"""Starts Ray as the agent says, and ends as soon as one of its essential processes has."""

import os
import platform
import select
import sys
import time
from dataclasses import replace

from clustersession.host.folders import agents_environment
from clustersession.model import versions
from clustersession.protocol import frames
from clustersession.rank import channel
from clustersession.runtimes.ray.messages import SETTINGS, TOKEN_FILE, RayOrder, RayStatus

_LOOK_SECONDS = 0.1


def _settle_environment(folder: str) -> None:
    """Set the variables that Ray reads when it is imported."""
    os.environ.update(SETTINGS, RAY_AUTH_TOKEN_PATH=f"{folder}/{TOKEN_FILE}")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.setdefault("RAY_DASHBOARD_STARTUP_TIMEOUT_S", "600")
    # gRPC's fork handlers now and then abort the server that is started for a client.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    if "OMP_NUM_THREADS" not in agents_environment(os.path.dirname(folder)):
        del os.environ["OMP_NUM_THREADS"]  # Ray gives each task as many as it has CPUs


def main() -> None:
    folder = os.environ["CLUSTERSESSION_WORKER"]
    del sys.path[0]
    os.chdir(folder)
    _settle_environment(folder)
    import ray

    versions.require("ray", ray.__version__, "our Ray nodes")
    from clustersession.runtimes.ray.daemon.head import Head
    from clustersession.runtimes.ray.daemon.node import RayProcesses

    with channel.connect() as agent, open(agent.fileno(), "rb", 0, closefd=False) as orders:
        status = RayStatus(f"Ray {ray.__version__} on Python {platform.python_version()}")
        agent.sendall(frames.pack(status))
        order: RayOrder = frames.read(RayOrder, orders)
        while order.head is None:
            order = frames.read(RayOrder, orders)

        def announce(address: str) -> None:
            agent.sendall(frames.pack(replace(status, head=address)))

        node = RayProcesses(order, folder, announce)
        head = None if order.head else Head(node, lambda usage: agent.sendall(frames.pack(usage)))
        said = status
        while node.is_running():
            status = replace(status, id=node.id, head=node.head)
            if head:
                status = head.update(order, status, time.monotonic())
            if status != said:
                agent.sendall(frames.pack(said := status))
            node.obey(order)
            if select.select([agent], [], [], _LOOK_SECONDS)[0]:
                order = frames.read(RayOrder, orders)
    os._exit(0)


main()
