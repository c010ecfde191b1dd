"""What a pod's status means for its node, in sentences."""

import math
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from clustersession.model.errors import Hopeless
from clustersession.model.sizes import size_in_words
from clustersession.providers.kubernetes import manifest, scripts
from clustersession.providers.kubernetes.quantities import amount

_KUEUE_GATE = "kueue.x-k8s.io/admission"
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_BUSY_REGISTRY = re.compile(
    r"QPS exceeded|toomanyrequests|Too Many Requests|\b50[0234] [A-Z]|unexpected EOF|reset by peer"
)
_NO_SHELL = re.compile(r'exec:? "?\S*\bsh"?: |exec format error|sleep: (command )?not found')
_DISRUPTIONS = {
    "EvictionByEvictionAPI": "its pod is evicted, as in a drain of {machine}",
    "PreemptionByScheduler": "its pod must make way for one of a higher priority",
    "DeletionByTaintManager": "its pod is evicted, since {machine} is tainted or does not answer",
    "DeletionByPodGC": "its pod is deleted, since {machine} is gone",
}
_USUAL_GRACE_SECONDS = 30


@dataclass(frozen=True)
class Pod:
    """As the API server last showed it."""

    raw: dict[str, Any]
    is_deleted: bool = False

    @property
    def name(self) -> str:
        return str(self.raw["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.raw["metadata"]["uid"])

    @property
    def machine(self) -> str:
        """Kubernetes calls it a node, which here is a pod."""
        return str(self.raw["spec"].get("nodeName", ""))

    @property
    def phase(self) -> str:
        return str(self._status.get("phase", "Pending"))

    @property
    def is_ours(self) -> bool:
        """Whether clustersession made it. A copy of such a pod has its labels too."""
        return self.annotation(manifest.POD_ANNOTATION) == self.name

    @property
    def is_running(self) -> bool:
        return "running" in self._state

    @property
    def is_terminating(self) -> bool:
        return "deletionTimestamp" in self.raw["metadata"]

    @property
    def is_queued(self) -> bool:
        return _KUEUE_GATE in self._gates

    @property
    def was_abandoned(self) -> bool:
        return scripts.ABANDONED_MARK in self._state.get("terminated", {}).get("message", "")

    @property
    def lacks_shell(self) -> bool:
        return bool(_NO_SHELL.search(self._state.get("terminated", {}).get("message", "")))

    @property
    def is_pull_delayed(self) -> bool:
        """Whether its registry has turned it away for now, and not for good."""
        return bool(_BUSY_REGISTRY.search(self._state.get("waiting", {}).get("message", "")))

    def label(self, name: str) -> str:
        return str(self.raw["metadata"].get("labels", {}).get(name, ""))

    def annotation(self, name: str) -> str:
        return str(self.raw["metadata"].get("annotations", {}).get(name, ""))

    def size(self, resource: str) -> int | None:
        """Its container's limit or else its request, which the namespace may have filled in."""
        resources = self._container.get("resources", {})
        sizes = {**resources.get("requests", {}), **resources.get("limits", {})}
        return math.ceil(amount(sizes[resource])) if resource in sizes else None

    def ending(self) -> str | None:
        """Why its node's processes are over, or must be taken to be."""
        ended, reason = self._state.get("terminated"), self._status.get("reason")
        if self.phase == "Failed" and reason:
            what = "was evicted from" if reason == "Evicted" else f"failed ({reason}) on"
            return f"its pod {what} {self.machine}: {_sentence(self._status.get('message', ''))}"
        if ended and ended.get("reason") == "OOMKilled" and ended.get("exitCode"):
            limit = self.size("memory")
            of_limit = f", of which it had {size_in_words(limit)}" if limit else ""
            return f"its pod ran out of memory (OOMKilled){of_limit}"
        if self.is_deleted or self.raw["metadata"].get("deletionGracePeriodSeconds") == 0:
            return self._disruption() or "its pod was deleted"
        if ended:
            return self.warning() or self._why_container_ended(ended)
        if self.phase in ("Failed", "Succeeded"):
            return self._why_set_up_failed()
        return None

    def warning(self) -> str | None:
        """Why it is about to be ended."""
        return self._disruption() or ("its pod is being deleted" if self.is_terminating else None)

    def ends_at(self, now: float) -> float:
        """After a warning. The cluster's clock may be ahead of ours."""
        metadata = self.raw["metadata"]
        if not self.is_terminating:
            grace = self.raw["spec"].get("terminationGracePeriodSeconds", _USUAL_GRACE_SECONDS)
            return now + float(grace)
        deadline = datetime.fromisoformat(metadata["deletionTimestamp"].replace("Z", "+00:00"))
        return min(now + float(metadata["deletionGracePeriodSeconds"]), deadline.timestamp())

    def obstacle(self, may_pull_later: bool) -> str:
        """What it waits for before it runs. Raises Hopeless if it never will as it is."""
        if self.is_queued:
            return f"waiting in the Kueue queue {self.label(manifest.QUEUE_LABEL)!r}"
        if self._gates:
            return f"its pod is held back by {', '.join(self._gates)}"
        scheduled = self._condition("PodScheduled")
        if scheduled.get("status") == "False":
            why = _sentence(re.split(r" preemption: ", scheduled.get("message", ""))[0])
            return f"no machine fits its pod yet, so it is unschedulable ({why})"
        for container in (*self._status.get("initContainerStatuses", ()), self._container_status):
            waiting = container.get("state", {}).get("waiting", {})
            reason, said = waiting.get("reason", ""), _sentence(waiting.get("message", ""))
            if reason in _PULL_FAILURES:
                problem = f"the image {container['image']} cannot be pulled ({reason}: {said})"
                if may_pull_later:
                    return f"{problem}; trying again"
                raise Hopeless(f"{problem}. Check its name, and imagePullSecrets in pod=")
            if reason == "CreateContainerConfigError" and "timed out" not in said:
                raise Hopeless(f"its container cannot be made: {said}. Check pod=")
            if said:
                return f"its container has not started ({said})"
        if not self.machine:
            return "its pod waits to be scheduled"
        return (
            f"its pod is starting on {self.machine}, which pulls its image and mounts its volumes"
        )

    @property
    def _status(self) -> dict[str, Any]:
        return dict(self.raw.get("status", {}))

    @property
    def _gates(self) -> list[str]:
        return [gate["name"] for gate in self.raw["spec"].get("schedulingGates", ())]

    @property
    def _container(self) -> dict[str, Any]:
        return self._own_among(self.raw["spec"]["containers"])

    @property
    def _container_status(self) -> dict[str, Any]:
        return self._own_among(self._status.get("containerStatuses", []))

    @property
    def _state(self) -> dict[str, Any]:
        return dict(self._container_status.get("state", {}))

    def _own_among(self, containers: list[dict[str, Any]]) -> dict[str, Any]:
        name = self.annotation(manifest.CONTAINER_ANNOTATION)
        return next((each for each in containers if each["name"] == name), {})

    def _condition(self, kind: str) -> dict[str, Any]:
        return next((c for c in self._status.get("conditions", ()) if c["type"] == kind), {})

    def _disruption(self) -> str | None:
        for kind in ("DisruptionTarget", "TerminationTarget"):  # The second is Kueue's.
            condition = self._condition(kind)
            if condition.get("status") == "True":
                if known := _DISRUPTIONS.get(condition.get("reason", "")):
                    return known.format(machine=self.machine or "its machine")
                return f"its pod is evicted ({_sentence(condition.get('message', kind))})"
        return None

    def _why_container_ended(self, ended: dict[str, Any]) -> str:
        said = _sentence(ended.get("message", "").strip().rpartition("\n")[2])
        if self.was_abandoned:
            return "its pod has ended itself, since the session had left it alone"
        if self.lacks_shell:
            return (
                f"the image {self._container['image']} cannot run `sh` and `sleep` ({said}). "
                "Choose one that has those, and Python 3.10 or newer"
            )
        if ended.get("reason") in ("StartError", "ContainerCannotRun"):
            return f"its container could not start: {said}"
        how = "was killed" if ended["exitCode"] == 137 else f"ended with {ended['exitCode']}"
        return f"its container {how} ({said})" if said else f"its container {how}"

    def _why_set_up_failed(self) -> str:
        for container in self._status.get("initContainerStatuses", ()):
            if code := container.get("state", {}).get("terminated", {}).get("exitCode"):
                return f"its pod's init container {container['name']!r} ended with {code}"
        return "its pod has ended"


def _sentence(message: str) -> str:
    return " ".join(message.split()).rstrip(".")
