"""Knows the session's pods: a listing and then a watch, both begun anew every so often."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace

from clustersession.host.tasks import TaskOwner
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.providers.kubernetes.kubectl import Kubectl
from clustersession.providers.kubernetes.manifest import SESSION_LABEL
from clustersession.providers.kubernetes.pods import Pod
from clustersession.providers.polling import Poller

_LIST_SECONDS = 30.0  # a watch can die in silence, and load balancers cut one that is idle for 60 s
_RETRY_SECONDS = 1.0


class PodWatcher:
    def __init__(
        self,
        kubectl: Kubectl,
        session_id: str,
        on_pod: Callable[[Pod], None],
        on_listed: Callable[[], None],
        on_outage: Callable[[Exception], None],
    ) -> None:
        self._kubectl, self._selector = kubectl, f"{SESSION_LABEL}={session_id}"
        self._on_pod, self._on_listed, self._on_outage = on_pod, on_listed, on_outage
        self.pods: dict[str, Pod] = {}  # by name. Deleted ones stay, for their last status.
        self._changed = asyncio.Event()
        self._tasks = TaskOwner()
        self._retry_seconds = _RETRY_SECONDS
        self.poller = Poller(self._list, self._list_failed, _LIST_SECONDS, _LIST_SECONDS)
        self.poller.hurry()

    def add(self, pod: Pod) -> None:
        """One that has just been made. The watch may have newer word of it already."""
        if pod.name not in self.pods:
            self._update(pod)

    async def changed(self, timeout: float) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout)

    async def until(self, name: str, condition: Callable[[Pod], object], timeout: float) -> bool:
        loop = asyncio.get_running_loop()
        give_up = loop.time() + timeout
        while not (name in self.pods and condition(self.pods[name])):
            if loop.time() >= give_up:
                return False
            await self.changed(give_up - loop.time())
        return True

    async def close(self) -> None:
        await self.poller.close()
        await self._tasks.close()

    async def _list(self) -> None:
        # A pod that is made while the listing is under way may be missing from it.
        expected = {name for name, pod in self.pods.items() if not pod.is_deleted}
        listing = await self._kubectl.get("pods", labelSelector=self._selector)
        self._tasks.cancel()
        self._retry_seconds = _RETRY_SECONDS
        listed = [Pod(raw) for raw in listing["items"]]
        for name in expected - {pod.name for pod in listed}:
            self._update(replace(self.pods[name], is_deleted=True))
        for pod in listed:
            self._update(pod)
        self._tasks.start(self._watch(listing["metadata"]["resourceVersion"]))
        self._on_listed()

    async def _watch(self, version: str) -> None:
        # If we are killed, this limit is what ends our kubectl.
        query = {"resourceVersion": version, "timeoutSeconds": f"{2 * _LIST_SECONDS:.0f}"}
        events = self._kubectl.watch("pods", labelSelector=self._selector, **query)
        with log_and_ignore(ClusterError, ValueError):  # The next listing says what is wrong.
            async with contextlib.aclosing(events):
                async for event in events:
                    if event["type"] != "ERROR":
                        self._update(Pod(event["object"], event["type"] == "DELETED"))
        await self._list_after(_RETRY_SECONDS)

    def _list_failed(self, error: Exception) -> None:
        if self.poller.problem is None:
            self._on_outage(error)
        self._tasks.start(self._list_after(self._retry_seconds))
        self._retry_seconds = min(1.5 * self._retry_seconds, _LIST_SECONDS)

    async def _list_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self.poller.hurry()

    def _update(self, pod: Pod) -> None:
        known = self.pods.get(pod.name)
        if not pod.is_ours or (known and known.is_deleted):
            return
        if known and known.uid != pod.uid:  # Ours is gone, and someone has used its name.
            pod = replace(known, is_deleted=True)
        self.pods[pod.name] = pod
        self._on_pod(pod)
        self._changed.set()
        self._changed = asyncio.Event()
