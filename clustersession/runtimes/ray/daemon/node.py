"""Ray's processes on one node. `ray start` would also look for a route out, and report usage."""

import contextlib
import json
import logging
import os
import resource
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.core.generated import autoscaler_pb2
from ray.exceptions import RpcError

from clustersession.host import memory
from clustersession.host.ports import hold_free_port
from clustersession.model.debug import log_and_ignore
from clustersession.runtimes.ray.messages import BASELINE_FILE, RAY_LOGS, TOKEN_FILE, RayOrder

_STORE_SHARE, _LEAST_STORE, _MOST_STORE = 0.3, 80 << 20, 200 << 30
_DEFAULTS = {
    "RAY_worker_niceness": "0",  # otherwise they starve on a shared machine
    "RAY_agent_register_timeout_ms": "300000",  # imports can be slow, as over NFS
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # it writes each printed line to both streams
    # A worker must start after its job has, to get that job's folder and variables.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


class _Node(Node):  # type: ignore[misc]
    """A head of this kind starts no dashboard, and lets others join before its raylet is up."""

    announce: Callable[[str], None]

    def start_head_processes(self) -> None:
        super().start_head_processes()
        _Node.announce(self.gcs_address)

    def start_api_server(self, **_: Any) -> None:
        pass


class RayProcesses:
    def __init__(self, order: RayOrder, folder: str, announce: Callable[[str], None]) -> None:
        with open(os.open(TOKEN_FILE, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            file.write(order.token)
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        Path(BASELINE_FILE).write_text(json.dumps(dict(os.environ)))
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with log_and_ignore(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
        logging.getLogger("ray").setLevel(logging.ERROR)
        _Node.announce = announce
        self.processes = _Node(
            _parameters(order, folder),
            head=not order.head,
            shutdown_at_exit=False,
            spawn_reaper=False,  # the agent ends the whole tree
        )
        self.id: str = self.processes.node_id
        self.head: str = self.processes.gcs_address
        self.gcs: Any = self.processes.get_gcs_client()
        self._draining = self._forwarding = False
        self._cpus = order.cpus

    def obey(self, order: RayOrder) -> None:
        if order.clients and not self._forwarding:
            self._forwarding = True
            self.processes.start_log_monitor()
        if order.cpus != self._cpus:  # another node has come to its host, or left it
            self._cpus = order.cpus
            with log_and_ignore(RpcError, ValueError):
                self.gcs.resize_raylet_resource_instances(self.id, {"CPU": float(order.cpus)})
        if order.drain_seconds is not None and not self._draining:
            self._draining, deadline = True, int(1000 * (time.time() + order.drain_seconds))
            reason = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION  # the kind that cannot be refused
            self.gcs.drain_node(self.id, reason, f"{order.name} is leaving", deadline)

    def is_running(self) -> bool:
        """False once it has drained. Any other end is a failure, told in Ray's own last words."""
        for kind in ("gcs_server", "raylet"):
            for info in self.processes.all_processes.get(kind, ()):
                if (status := info.process.poll()) is None:
                    continue
                if self._draining:
                    return False
                logs = Path(RAY_LOGS).glob(f"{kind}.*")
                lines = (line for log in logs for line in _last_complaints(log))
                print(*lines, sep="\n", file=sys.stderr)
                raise RuntimeError(f"its {kind} ended with status {status}")
        return True


def _last_complaints(log: Path) -> list[str]:
    lines = log.read_text(errors="replace").splitlines()[-200:]
    return [line for line in lines if " E " in line[:40] or " C " in line[:40]][-5:]


def _agents_ports() -> dict[str, int]:
    """A raylet that must wait for its agents to choose them gives up after 15 s."""
    names = ("metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent")
    with contextlib.ExitStack() as held:
        return {f"{n}_port": held.enter_context(hold_free_port()).getsockname()[1] for n in names}


def _parameters(order: RayOrder, folder: str) -> RayParams:
    total = order.memory or memory.limit() // order.neighbours
    shared = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else _MOST_STORE
    room = 0.9 * shared / order.neighbours
    store = int(max(_LEAST_STORE, min(_STORE_SHARE * total, room, _MOST_STORE)))
    temporary, session, _ = Path(folder, RAY_LOGS).parts[-3:]
    return RayParams(
        gcs_address=order.head or None,
        node_ip_address=order.address,
        node_name=order.name,
        num_cpus=order.cpus,
        num_gpus=order.gpus,
        memory=max(0, total - store),
        object_store_memory=store,
        # Without shared memory to speak of, as in many containers, the store is a file.
        plasma_directory=folder if room < _LEAST_STORE else None,
        temp_dir=f"{folder}/{temporary}",
        session_name=session,  # short, since its sockets' paths must be
        worker_path=str(Path(__file__).with_name("worker_entry.py")),
        min_worker_port=0,
        max_worker_port=0,
        dashboard_host=order.address,
        **_agents_ports(),
        include_log_monitor=False,
        no_monitor=True,  # the autoscaler's
    )
