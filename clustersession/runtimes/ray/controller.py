"""Shows the Ray cluster, with its usage, which changes too often to go through the scheduler."""

from dataclasses import replace

from clustersession.controller.runtimes import RuntimeController
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.sizes import size_in_words
from clustersession.model.snapshot import ServiceView, Snapshot
from clustersession.model.words import counted
from clustersession.runtimes.ray.messages import RayToken, RayUsage, RayView
from clustersession.runtimes.ray.service import RayCluster

_ON_KILL = "Ray runs that work again where the job lets it; with its head, the driver starts again."


class RayController(RuntimeController):
    _usage = RayUsage()

    def hear(self, record: RuntimeData) -> None:
        if isinstance(record, RayUsage):
            self._usage = record

    async def answer(self, request: RuntimeData) -> RayToken:
        return RayToken(self.controller.service_token)

    def amend(self, snapshot: Snapshot) -> Snapshot:
        state = self.controller.state
        ray = RayCluster.of(state)
        if (view := ray.view(state)) is None:
            return snapshot
        if view.state == "ready":
            view = replace(view, usage=self._usage)
        shown = replace(_in_words(view), on_kill=_ON_KILL if ray.running_job(state) else "")
        details = {**snapshot.details, view.runtime: view}
        return replace(snapshot, services=(*snapshot.services, shown), details=details)


def _in_words(view: RayView) -> ServiceView:
    size = f"{counted(view.nodes, 'node')}, with its head on {view.head}" if view.head else ""
    usage = [
        f"{name.replace('_store_memory', ' store')} {size_in_words(used)} of {size_in_words(total)}"
        if name.endswith("memory")
        else f"{name} {used:g} of {total:g}"
        for name, (used, total) in view.usage.resources.items()
    ]
    if view.usage.waiting:
        usage.append(f"{view.usage.waiting} waiting")
    return ServiceView(
        "Ray", view.state, size, view.reason, tuple(usage), view.shortfall, view.dashboard
    )


CONTROLLER = RayController
