"""What only the head does: tell Ray of deaths, watch its resources, and let people in."""

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray._private import services
from ray._private.node import Node
from ray._private.utils import get_dashboard_dependency_error
from ray.core.generated import autoscaler_pb2, common_pb2, gcs_service_pb2
from ray.exceptions import RpcError

from clustersession.host.ports import hold_free_port
from clustersession.model.debug import log_and_ignore
from clustersession.runtimes.ray.daemon.demands import usage_of
from clustersession.runtimes.ray.daemon.node import RayProcesses
from clustersession.runtimes.ray.messages import RayOrder, RayStatus, RayUsage

_LOOK_SECONDS = 1.0
_CALL_SECONDS = 5.0


class Head:
    def __init__(self, node: RayProcesses, tell: Callable[[RayUsage], None]) -> None:
        self._node, self._tell = node, tell
        self._looked_at, self._dashboard = 0.0, ""
        self._client_server: object = None
        self._wants_dashboard = True

    def update(self, order: RayOrder, status: RayStatus, now: float) -> RayStatus:
        if order.is_whole and self._wants_dashboard:
            self._wants_dashboard = False
            threading.Thread(target=self._start_dashboard, daemon=True).start()
        for id in set(order.dead) - set(status.unregistered):
            self._unregister(id)
        status = replace(status, unregistered=order.dead, dashboard=self._dashboard)
        if order.clients and status.client_port is None:
            status = replace(status, client_port=self._serve_clients())
        if now - self._looked_at >= _LOOK_SECONDS:
            self._looked_at = now
            with log_and_ignore(RpcError):
                reply = autoscaler_pb2.GetClusterResourceStateReply.FromString(
                    self._node.gcs.get_cluster_resource_state(_CALL_SECONDS)
                )
                self._tell(usage := usage_of(reply.cluster_resource_state))
                used = (usage.resources.get(name, (0, 0))[0] for name in ("CPU", "GPU"))
                status = replace(status, busy=any(used))
        return status

    def _unregister(self, id: str) -> None:
        """If this fails, Ray's own health checks find the death, many seconds later."""
        with log_and_ignore(ImportError):
            import grpc
            from ray._private.gcs_utils import create_gcs_channel
            from ray.core.generated.gcs_service_pb2_grpc import NodeInfoGcsServiceStub

            death = common_pb2.NodeDeathInfo(
                reason=common_pb2.NodeDeathInfo.UNEXPECTED_TERMINATION,
                reason_message="its node was killed or lost",
            )
            request = gcs_service_pb2.UnregisterNodeRequest(
                node_id=bytes.fromhex(id), node_death_info=death
            )
            cluster = [("ray_cluster_id", self._node.gcs.cluster_id.hex())]
            with log_and_ignore(grpc.RpcError), create_gcs_channel(self._node.head) as line:
                gcs = NodeInfoGcsServiceStub(line)
                gcs.UnregisterNode(request, timeout=_CALL_SECONDS, metadata=cluster)

    def _serve_clients(self) -> int:
        """Start Ray's client server, and return its port, or 0 where it is not installed."""
        try:
            from ray.util.client.server import proxier
        except ImportError:
            return 0
        # Its own choice starts at one port, for which two heads on a host would race.
        manager: Any = proxier.ProxyManager
        manager._get_unused_port = lambda *_: _free_port()
        node, port = self._node, _free_port()
        self._client_server = proxier.serve_proxier(
            "127.0.0.1",
            port,
            node.head,
            runtime_env_agent_address=node.processes.runtime_env_agent_address,
            node_id=node.id,
        )
        return port

    def _start_dashboard(self) -> None:
        """Last, and with what CPU is left: it takes longer than all the rest of the start."""
        os.nice(10)  # of this thread, and so of what it starts
        if get_dashboard_dependency_error():
            return
        # It asks the clouds' metadata addresses where it is, unless its home has this file.
        home = Path.cwd()
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        user_packages = os.environ.get("PYTHONUSERBASE") or os.path.expanduser("~/.local")
        env = {"HOME": str(home), "PYTHONUSERBASE": user_packages, "DASHBOARD_METRIC_PORT": "0"}
        start = services.start_ray_process

        def start_at_home(command: list[str], kind: str, **options: Any) -> Any:
            return start(
                command, kind, **options | ({"env_updates": env} if kind == "dashboard" else {})
            )

        services.start_ray_process = start_at_home
        processes = self._node.processes
        processes._ray_params.dashboard_port = _free_port()
        Node.start_api_server(processes, include_dashboard=True, raise_on_failure=False)
        self._dashboard = f"http://{processes.webui_url}" if processes.webui_url else ""


def _free_port() -> int:
    with hold_free_port() as holder:
        port: int = holder.getsockname()[1]
    return port
