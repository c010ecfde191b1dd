"""Keeps the session's pods matched to its nodes.

A node's pod has a name that follows from the node's. So one whose making was never answered, or
that an earlier controller made, is found like any other: it is used if its node wants it, and else
deleted. A node is lost only on the cluster's word, never because the cluster does not answer.
"""

import asyncio
import socket
import time
from dataclasses import replace

from clustersession.host.tasks import TaskOwner
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError, Hopeless
from clustersession.model.specs import Allocation, SessionSpec
from clustersession.model.words import length_in_words
from clustersession.providers import Desk, Link
from clustersession.providers.kubernetes import contexts, refusals, scripts
from clustersession.providers.kubernetes.cleaner import USED_FILE
from clustersession.providers.kubernetes.contexts import KubeContext
from clustersession.providers.kubernetes.kubectl import Kubectl, KubectlError
from clustersession.providers.kubernetes.link import PodLink
from clustersession.providers.kubernetes.manifest import GPU, NODE_LABEL, PodRequest, manifest_of
from clustersession.providers.kubernetes.pods import Pod
from clustersession.providers.kubernetes.watcher import PodWatcher

_RETRY_SECONDS = (0.5, 10.0)
_NEW_NAMESPACE_SECONDS = 15.0  # for a refusal that should be brief, before any pod has been made
_QUOTA_SECONDS = 15.0  # for a quota to notice that a pod of ours has gone
_STATUS_SECONDS = 2.5  # for the kubelet to report why a container has ended
_EVENTS_SECONDS = 10.0
_DELETE_SECONDS = 20.0
_OVERDUE_SECONDS = 30.0  # past its grace period, a pod's machine is not answering
_HOLD_SECONDS = 72 * 3600.0  # a weekend


class KubernetesProvider:
    def __init__(
        self, request: PodRequest, context: KubeContext, session: SessionSpec, desk: Desk
    ) -> None:
        self._request, self._session, self._desk = request, session, desk
        self._kubectl, self._used_file = Kubectl(context), desk.folder / USED_FILE
        self._held = {node: allocation.handle for node, allocation in desk.held.items()}  # uids
        self._creating: dict[str, asyncio.Task[None]] = {}
        self._deleting: set[str] = set()
        self._recalled: dict[str, float] = {}  # and when each ends
        self._lost: set[str] = set()
        self._replacements_to_refuse: list[str] = []  # the reason for each
        self._vacated_at = float("-inf")
        self._is_adopted, self._has_pulled = self._used_file.exists(), bool(desk.held)
        self._may_read_events, self._has_warned_of_queue = True, False
        self._tasks = TaskOwner(on_crash=lambda error: None)  # Their callers see how they end.
        self._background = TaskOwner()
        self._preparing: asyncio.Task[None] | None = None
        self._watcher = PodWatcher(
            self._kubectl, desk.session_id, self._review, self._review_listing, self._note_outage
        )

    async def allocate(self, node: str) -> Allocation:
        if self._replacements_to_refuse:
            raise Hopeless(self._replacements_to_refuse.pop())
        await self._create_with_retries(node)
        pod = await self._await_running(node)
        self._held[node], self._has_pulled = pod.uid, True
        self._desk.notice(node, "setting up", None)
        return self._allocation_of(pod)

    async def open(self, allocation: Allocation) -> Link:
        name = allocation.host
        if allocation.handle not in self._held.values():
            raise Hopeless("its pod is gone")
        if (pod := self._watcher.pods.get(name)) and (ending := pod.ending()):
            raise Hopeless(ending)

        async def await_ending() -> str | None:
            has_ended = await self._watcher.until(name, Pod.ending, _STATUS_SECONDS)
            return self._watcher.pods[name].ending() if has_ended else None

        words = ["exec", "--stdin", name, "--", "sh", "-c", scripts.LINK_SHELL]
        return PodLink(await self._kubectl.start(words), self._request.image, await_ending)

    def doubt(self) -> asyncio.Future[None]:
        self._watcher.poller.hurry()
        return self._watcher.poller.next_poll()

    async def release(self, node: str, clean: bool) -> str | None:
        name, watcher = self._request.pod_name(node), self._watcher
        if creating := self._creating.pop(node, None):
            await asyncio.wait([creating])
        uid = self._held.pop(node, None)
        if uid is None and name not in watcher.pods and self._used_file.exists():
            await watcher.poller.poll_now()
        if name in watcher.pods:
            uid = None if watcher.pods[name].is_deleted else watcher.pods[name].uid
        return await self._delete(name, uid) if uid else None

    async def close(self) -> None:
        await self._watcher.close()
        await self._tasks.close()
        await self._background.close()

    async def _create_with_retries(self, node: str) -> None:
        began, pause = time.monotonic(), _RETRY_SECONDS[0]
        while True:
            try:
                await self._prepare()
                # It is not cancelled with us, or `release` could not know whether there is a pod.
                self._creating[node] = self._tasks.start(self._create(node))
                return await asyncio.shield(self._creating[node])
            except KubectlError as error:
                problem = refusals.explain(error, self._kubectl)
                if not self._is_worth_waiting(error, time.monotonic() - began):
                    raise Hopeless(problem) from None
                self._desk.notice(node, f"{problem}; trying again", None)
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, _RETRY_SECONDS[1])

    def _is_worth_waiting(self, error: KubectlError, waited: float) -> bool:
        if refusals.is_over_quota(error):
            is_vacating = bool(self._deleting) or any(map(self._desk.is_leaving, self._held))
            return is_vacating or time.monotonic() - self._vacated_at < _QUOTA_SECONDS
        if self._is_adopted or self._watcher.pods:  # The cluster has worked for this session.
            return refusals.may_pass(error)
        has_answered = error.reason not in ("", "Unauthorized")
        return has_answered and refusals.may_pass(error) and waited < _NEW_NAMESPACE_SECONDS

    async def _prepare(self) -> None:
        """Once for all nodes, unless it fails."""
        task = self._preparing
        if task is None or (task.done() and task.exception()):
            task = self._preparing = self._tasks.start(self._check_and_inherit())
        await asyncio.shield(task)

    async def _check_and_inherit(self) -> None:
        if not self._used_file.exists():
            await refusals.check_rights(self._kubectl)
            self._used_file.touch()
        if self._kubectl.context.name is None and self._request.image == contexts.hub_image():
            with log_and_ignore(KubectlError):  # Our own pod may be in another namespace.
                own = await self._kubectl.get(f"pods/{socket.gethostname()}")
                spec = {"imagePullSecrets": own["spec"].get("imagePullSecrets", [])}
                patch = self._request.patch
                spec.update(patch.get("spec", {}))
                self._request = replace(self._request, patch={**patch, "spec": spec})

    async def _create(self, node: str) -> None:
        pods = self._watcher.pods
        avoid = {pods[name].machine for name in self._desk.set_aside if name in pods}
        try:
            pod = Pod(await self._kubectl.create_pod(manifest_of(self._request, node, avoid)))
        except KubectlError as error:
            # A quota is checked first, and counts the pod that is there already.
            if error.reason != "AlreadyExists" and not refusals.is_over_quota(error):
                raise
            await self._watcher.poller.poll_now()
            if self._request.pod_name(node) not in pods:
                raise
        else:
            self._watcher.add(pod)
            if self._request.queue and not pod.is_queued and not self._has_warned_of_queue:
                self._has_warned_of_queue = True
                message = (
                    f"The queue {self._request.queue!r} has no effect, since Kueue does not manage "
                    f"pods in the namespace {self._kubectl.context.namespace!r}."
                )
                self._desk.note("queue_unused", message)

    async def _await_running(self, node: str) -> Pod:
        name, may_pull_later = self._request.pod_name(node), self._has_pulled
        event, asked_at = "", time.monotonic()
        while True:
            pod = self._watcher.pods[name]
            if ending := pod.ending() or pod.warning():
                raise Hopeless(ending) if pod.lacks_shell else ClusterError(ending)
            if pod.is_running:
                return pod
            may_pull_later |= pod.is_pull_delayed or self._has_pulled
            self._desk.notice(node, pod.obstacle(may_pull_later) + event, None)
            if time.monotonic() - asked_at < _EVENTS_SECONDS:
                await self._watcher.changed(_EVENTS_SECONDS)
            else:
                event, asked_at = await self._latest_event(pod), time.monotonic()

    async def _latest_event(self, pod: Pod) -> str:
        """Only events tell of a volume that cannot be mounted, but the Role does without them."""
        if not pod.machine:
            return ""
        events = []
        if self._may_read_events:
            try:
                query = f"involvedObject.uid={pod.uid},type=Warning"
                events = (await self._kubectl.get("events", fieldSelector=query))["items"]
            except KubectlError as error:
                self._may_read_events = error.reason != "Forbidden"
        if said := [each["message"] for each in events if each.get("reason") != "FailedScheduling"]:
            return f" ({said[-1].strip().rstrip('.')})"
        return "" if self._may_read_events else f"; see `kubectl describe pod {pod.name}`"

    def _allocation_of(self, pod: Pod) -> Allocation:
        # A pod sees all of its machine's CPUs, and one that has asked for none is promised none.
        gpus = pod.size(GPU)
        cpus = pod.size("cpu") or self._session.ranks_per_node or gpus or 1
        count = {"PYTHON_CPU_COUNT": str(cpus)}  # for os.cpu_count(), from Python 3.13 on
        return Allocation(
            pod.name,
            env={name: value for name, value in count.items() if name not in self._session.env},
            cpus=cpus,
            gpus=gpus,
            memory=pod.size("memory"),
            handle=pod.uid,
            setup=scripts.RESTORE_PATH if self._session.setup else "",
            disposable=True,
            hold_seconds=_HOLD_SECONDS,
        )

    async def _delete(self, name: str, uid: str) -> str | None:
        """Returns once the pod is gone, or says why it is not."""
        self._deleting.add(name)
        try:
            if not await self._ask_to_delete(name, uid):
                return None
            if name not in self._watcher.pods:
                await self._watcher.poller.poll_now()
            is_known = name in self._watcher.pods
            if not is_known or await self._watcher.until(name, _is_deleted, _DELETE_SECONDS):
                return None
            return f"its pod {name} is still terminating; its machine may not be answering"
        except KubectlError as error:
            within = length_in_words(scripts.ABANDONED_SECONDS)
            return (
                f"its pod {name} could not be deleted: {error}. It ends itself within {within} of "
                "its agent; check with `clustersession gc`"
            )
        finally:
            self._deleting.discard(name)
            self._vacated_at = time.monotonic()

    async def _ask_to_delete(self, name: str, uid: str) -> bool:
        give_up = time.monotonic() + _DELETE_SECONDS
        while True:
            try:
                return await self._kubectl.delete_pod(name, uid)
            except KubectlError as error:
                if error.reason == "Unauthorized" or time.monotonic() >= give_up:
                    raise
            await asyncio.sleep(2 * _RETRY_SECONDS[0])

    def _review(self, pod: Pod) -> None:
        node = pod.label(NODE_LABEL)
        if pod.is_deleted:
            self._vacated_at = time.monotonic()
        if node not in self._held:
            return
        if pod.uid != self._held[node]:
            self._lose(node, "its pod was deleted")
        elif ending := pod.ending():
            self._lose(node, ending, is_final=pod.was_abandoned or pod.lacks_shell)
        elif (warning := pod.warning()) and node not in self._recalled:
            self._recalled[node] = pod.ends_at(time.time())
            self._desk.recall(node, self._recalled[node], warning)
        elif warning and time.time() > self._recalled[node] + _OVERDUE_SECONDS:
            self._lose(node, warning)

    def _review_listing(self) -> None:
        pods = self._watcher.pods
        for node in list(self._held):
            if self._request.pod_name(node) not in pods:  # It went while there was no controller.
                self._lose(node, "its pod no longer exists")
        for name, pod in pods.items():
            node = pod.label(NODE_LABEL)
            is_unwanted = node not in self._held and self._desk.is_leaving(node)
            if is_unwanted and not (pod.is_deleted or pod.is_terminating or name in self._deleting):
                self._background.start(self._delete(name, pod.uid))

    def _lose(self, node: str, reason: str, is_final: bool = False) -> None:
        """A pod that has ended itself is not replaced: even `ls` restarts a forgotten session's
        controller, and that must not take its GPUs again.
        """
        if node in self._lost:
            return
        self._lost.add(node)
        if is_final and self._session.auto_replace and not self._desk.is_leaving(node):
            self._replacements_to_refuse.append(f"it was to replace {node}, and {reason}")
        self._desk.lose(node, reason)

    def _note_outage(self, error: Exception) -> None:
        if self._held:
            problem = str(error)
            if isinstance(error, KubectlError) and error.reason in ("", "Unauthorized"):
                problem = refusals.explain(error, self._kubectl)
            message = f"The nodes go on, but Kubernetes cannot be asked about them: {problem}."
            self._desk.note("kubernetes_silent", message)


def _is_deleted(pod: Pod) -> bool:
    return pod.is_deleted
