"""The manifest of a node's pod: our defaults, then the user's patch, then what must be ours."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from clustersession.providers.kubernetes import contexts, patches, scripts
from clustersession.providers.resources import this_owner

SESSION_LABEL = "clustersession/session-id"
NODE_LABEL = "clustersession/node"
SESSION_ANNOTATION = "clustersession/session"
OWNER_ANNOTATION = "clustersession/owner"
POD_ANNOTATION = "clustersession/pod"  # the pod's own name, which a copy of it does not have
CONTAINER_ANNOTATION = "kubectl.kubernetes.io/default-container"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
GPU = "nvidia.com/gpu"

_USER = 1000  # Jupyter's and Ray's images have it, and most others have no user but root
_GRACE_SECONDS = 120  # for a replacement to start and take over. A pod ends sooner if it can.
_SHARED_MEMORY = "clustersession-shm"


@dataclass(frozen=True)
class PodRequest:
    session: str
    session_id: str
    image: str
    resources: dict[str, str]
    queue: str | None
    patch: dict[str, Any]

    def pod_name(self, node: str) -> str:
        """It is the pod's host name too, which can have 63 characters."""
        session = re.sub("[^a-z0-9]+", "-", self.session.lower())[:24].strip("-")
        return "-".join(filter(None, ["cs", session, self.session_id, node]))


def manifest_of(request: PodRequest, node: str, avoid: Collection[str] = ()) -> dict[str, Any]:
    """`avoid` names machines of the cluster on which nodes have kept failing."""
    name = patches.node_container(request.patch).get("name", patches.CONTAINER)
    pod: dict[str, Any] = {}
    for layer in (_defaults(request, name), request.patch, _required(request, node, name)):
        pod = patches.merge(pod, layer)
    spec, container = pod["spec"], pod["spec"]["containers"][0]
    if sidecars := spec["containers"][1:]:
        # As ordinary containers they would outlast the node's, and keep an abandoned pod's GPUs.
        native = [{**each, "restartPolicy": "Always"} for each in sidecars]
        spec["initContainers"] = [*spec.get("initContainers", ()), *native]
        spec["containers"] = [container]
    own_user = container.get("securityContext", {}).get("runAsUser")
    security = spec.setdefault("securityContext", {})
    if 0 in (own_user, security.get("runAsUser")):
        security.pop("runAsNonRoot", None)
    if spec.get("serviceAccountName") is None:
        spec.setdefault("automountServiceAccountToken", False)
    pod = patches.merge(_for_gpus(container), pod)
    if avoid:
        pod = patches.merge(pod, _avoiding(avoid))
    return dict(pod)


def _defaults(request: PodRequest, container: str) -> dict[str, Any]:
    """They pass the "restricted" level of pod security."""
    user = {"runAsUser": _USER}
    if request.image == contexts.hub_image() and os.getuid():  # who owns the files on volumes
        user = {"runAsUser": os.getuid(), "runAsGroup": os.getgid()}
    unmovable = {
        "karpenter.sh/do-not-disrupt": "true",
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    }
    powerless = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    confined = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    return {
        "metadata": {"annotations": unmovable},
        "spec": {
            "containers": [
                {
                    "name": container,
                    "securityContext": powerless,
                    "volumeMounts": [{"name": _SHARED_MEMORY, "mountPath": "/dev/shm"}],
                }
            ],
            # It can hold as much as the pod's memory. Without it, /dev/shm has 64 MiB.
            "volumes": [{"name": _SHARED_MEMORY, "emptyDir": {"medium": "Memory"}}],
            "securityContext": {**confined, **user},
            "terminationGracePeriodSeconds": _GRACE_SECONDS,
            "enableServiceLinks": False,
        },
    }


def _required(request: PodRequest, node: str, container: str) -> dict[str, Any]:
    name = request.pod_name(node)
    labels = {
        "app.kubernetes.io/managed-by": "clustersession",
        SESSION_LABEL: request.session_id,
        NODE_LABEL: node,
    }
    if request.queue:
        labels[QUEUE_LABEL] = request.queue
    annotations = {
        SESSION_ANNOTATION: request.session,
        OWNER_ANNOTATION: this_owner(),
        POD_ANNOTATION: name,
        CONTAINER_ANNOTATION: container,
    }
    own = {
        "name": container,
        "image": request.image,
        "command": ["sh", "-c", scripts.MAIN_PROCESS.replace("$", "$$")],  # the kubelet halves them
        "resources": {"requests": request.resources, "limits": request.resources},
        "terminationMessagePath": None,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": None, "labels": labels, "annotations": annotations},
        "spec": {"containers": [own], "restartPolicy": "Never"},
    }


def _for_gpus(container: dict[str, Any]) -> dict[str, Any]:
    resources = container["resources"]
    asked = [name for name, size in resources["limits"].items() if str(size) != "0"]
    if any(name.startswith("nvidia.com/") for name in asked) or resources.get("claims"):
        return {
            "spec": {"tolerations": [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]}
        }
    # CUDA images ask for all of the machine's GPUs, and would get those of other people's pods.
    hidden = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "none"}
    return {"spec": {"containers": [{"name": container["name"], "env": [hidden]}]}}


def _avoiding(machines: Collection[str]) -> dict[str, Any]:
    """Only a preference, since there may be no other machine."""
    others = [
        {"key": "metadata.name", "operator": "NotIn", "values": [m]} for m in sorted(machines)
    ]
    terms = [{"weight": 100, "preference": {"matchFields": others}}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}
    return {"spec": {"affinity": affinity}}
