"""Where `gc` looks on Kubernetes."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from clustersession.model.errors import BadInput
from clustersession.providers.kubernetes import contexts, manifest
from clustersession.providers.kubernetes.contexts import KubeContext
from clustersession.providers.kubernetes.kubectl import Kubectl, KubectlError
from clustersession.providers.kubernetes.pods import Pod
from clustersession.providers.options import option
from clustersession.providers.resources import Resource, StoredSession

USED_FILE = "kubernetes-used"  # in the folder of a session that may have made pods


@dataclass
class KubernetesCleaner:
    namespace: Sequence[str] = field(
        default=(), metadata=option("Default: the context's, and your sessions'.")
    )
    context: str | None = field(
        default=None, metadata=option("Default: the current one, and your sessions'.")
    )

    def __post_init__(self) -> None:
        self._found: dict[Resource, tuple[Kubectl, Pod]] = {}

    async def find(
        self, sessions: Sequence[StoredSession], failed: Callable[[str], None]
    ) -> list[Resource]:
        is_narrowed = bool(self.namespace or self.context)
        folders = (each.folder for each in sessions if (each.folder / USED_FILE).exists())
        used = [] if is_narrowed else list(filter(None, map(contexts.stored, folders)))
        try:
            named = self._named_contexts()
        except BadInput:
            if not used:
                raise
            named = []
        for context in dict.fromkeys([*used, *named]):
            try:
                await self._search(Kubectl(context))
            except KubectlError as error:
                message = f"Cannot look in {context}: {error}."
                if is_narrowed or context in used:
                    failed(message)
                elif not used:  # Someone who uses only other providers may have a stale context.
                    raise BadInput(message) from None
        return list(self._found)

    async def remove(self, resource: Resource) -> str | None:
        kubectl, pod = self._found[resource]
        return "its pod is ending" if await kubectl.delete_pod(pod.name, pod.uid) else None

    def _named_contexts(self) -> list[KubeContext]:
        for namespace in self.namespace:
            contexts.check_namespace(namespace)
        namespaces: Sequence[str | None] = self.namespace or [None]
        return [contexts.resolve(self.context, each, os.getcwd()) for each in namespaces]

    async def _search(self, kubectl: Kubectl) -> None:
        known = {pod.uid for _, pod in self._found.values()}  # Two contexts may name one cluster.
        listing = await kubectl.get("pods", labelSelector=manifest.SESSION_LABEL)
        for pod in map(Pod, listing["items"]):
            if pod.is_ours and pod.uid not in known:
                resource = Resource(
                    str(kubectl.context),
                    "pod",
                    pod.name,
                    "Terminating" if pod.is_terminating else pod.phase,
                    pod.annotation(manifest.SESSION_ANNOTATION),
                    pod.label(manifest.SESSION_LABEL),
                    pod.annotation(manifest.OWNER_ANNOTATION),
                )
                self._found[resource] = kubectl, pod
