"""A pod for each node, made and reached with the user's own `kubectl`."""

import os
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from clustersession.model import checks
from clustersession.model.errors import BadInput
from clustersession.model.specs import SessionSpec
from clustersession.providers import Desk, Provider
from clustersession.providers.kubernetes import contexts, patches, quantities
from clustersession.providers.kubernetes.cleaner import KubernetesCleaner
from clustersession.providers.kubernetes.manifest import PodRequest
from clustersession.providers.kubernetes.provider import KubernetesProvider
from clustersession.providers.options import option
from clustersession.providers.resources import Cleaner


@dataclass
class Kubernetes:
    """One pod for each node, through your `kubectl` and its context, or from inside a pod.

    `image` needs `sh`, Python 3.10 or newer and your torch. On JupyterHub it is by default your
    server's own. `cpus`, `memory` and `gpus` are for each node. `queue` is a Kueue LocalQueue.
    `pod` patches the pod's manifest, and is a dict or the path of a YAML file.
    """

    name: ClassVar[str] = "kubernetes"
    title: ClassVar[str] = "Kubernetes"
    cleaner: ClassVar[type[Cleaner]] = KubernetesCleaner
    idle_timeout: ClassVar[float] = 3600.0
    image: str | None = field(
        default=None,
        metadata=option(
            "A container image. Default on JupyterHub: your server's.",
            hint="on JupyterHub, your server's",
            main=True,
            selects=True,
        ),
    )
    _: KW_ONLY
    namespace: str | None = field(
        default=None,
        metadata=option("Default: the context's.", hint="the context's", main=True, selects=True),
    )
    context: str | None = field(
        default=None,
        metadata=option("Default: kubectl's current one.", hint="the current one", selects=True),
    )
    cpus: float | str | None = field(
        default=None,
        metadata=option("CPUs for each node.", label="CPUs a node", metavar="NUMBER", main=True),
    )
    memory: int | str | None = field(
        default=None,
        metadata=option(
            "Memory for each node, such as 64G.",
            label="Memory a node",
            hint="such as 64G",
            metavar="SIZE",
            main=True,
        ),
    )
    gpus: int | None = field(
        default=None, metadata=option("GPUs for each node.", label="GPUs a node", main=True)
    )
    queue: str | None = field(
        default=None, metadata=option("A Kueue LocalQueue.", label="Kueue queue", selects=True)
    )
    pod: checks.PathLike | Mapping[str, Any] | None = field(
        default=None,
        metadata=option(
            "A patch for the pods: a YAML file, or a JSON object.",
            label="Patch for the pods",
            hint="a YAML file",
            metavar="FILE",
            selects=True,
            is_path=True,
        ),
    )

    def __post_init__(self) -> None:
        # The file is read now, so that a later edit of it changes no live session.
        self.pod = patch = patches.read_patch(self.pod)
        if self.image is None:
            self.image = patches.node_container(patch).get("image") or contexts.hub_image()
        if self.namespace is None:
            self.namespace = patch.get("metadata", {}).get("namespace")
        _check("image", self.image, r"\w[\w.:/@+-]*", "a name such as 'pytorch/pytorch:latest'")
        _check("context", self.context, r"[^\0\n]+", "the name of a kubectl context")
        _check("queue", self.queue, r"[a-z\d][a-z\d.-]{0,62}", "the name of a Kueue LocalQueue")
        contexts.check_namespace(self.namespace)
        self.cpus = None if self.cpus is None else quantities.checked_cpus(self.cpus)
        self.memory = None if self.memory is None else quantities.checked_memory(self.memory)
        self.gpus = checks.optional_number(self.gpus, "gpus", 0)

    @property
    def default_python(self) -> str | None:
        """An image's own, unless we run in that image too, perhaps in another environment."""
        return None if self.image == contexts.hub_image() else "python3"

    def capacity(self, session: SessionSpec) -> None:
        if self.image is None:
            raise BadInput(
                "The kubernetes provider needs image. Name one that has Python and your torch, "
                "such as image='pytorch/pytorch:latest'."
            )
        contexts.resolve(self.context, self.namespace, os.getcwd())

    def connect(self, session: SessionSpec, desk: Desk) -> Provider:
        assert self.image is not None
        assert isinstance(self.pod, dict)
        sizes = {"cpu": self.cpus, "memory": self.memory, "nvidia.com/gpu": self.gpus}
        resources = {name: str(size) for name, size in sizes.items() if size is not None}
        request = PodRequest(
            session.name, desk.session_id, self.image, resources, self.queue, self.pod
        )
        context = contexts.fixed(desk.folder, self.context, self.namespace, session.origin)
        return KubernetesProvider(request, context, session, desk)


def _check(what: str, value: object, pattern: str, wanted: str) -> None:
    if value is not None and not (isinstance(value, str) and re.fullmatch(pattern, value)):
        raise BadInput(f"{what} must be {wanted}, not {value!r}.")


PLUGIN = Kubernetes
