"""Runs cells. The scheduler only hears of them, since a decision takes longer than a short cell."""

from collections.abc import Sequence
from dataclasses import replace

from clustersession.controller.controller import Controller
from clustersession.controller.runtimes import RuntimeController
from clustersession.model.commands import Cancel
from clustersession.model.errors import BadInput
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.snapshot import Snapshot, TimelineEvent
from clustersession.protocol.requests import Submit
from clustersession.runtimes.cells.controller.cell_files import CellFiles
from clustersession.runtimes.cells.controller.hangs import CellHangMonitor
from clustersession.runtimes.cells.controller.runner import CellRunner
from clustersession.runtimes.cells.controller.store import CellStore
from clustersession.runtimes.cells.controller.workers import CellWorkers
from clustersession.runtimes.cells.messages import CellPage, CellRequest, CellUpdate, ResetCells
from clustersession.runtimes.cells.service import CellService


class CellsController(RuntimeController):
    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        state = controller.state
        files = CellFiles(controller)
        self._store = CellStore(controller.writer, controller.recorder)
        pool = CellWorkers(state, files, controller.post, controller.fleet.send_to_worker)
        self._hangs = CellHangMonitor(controller, pool, self._store)
        self._runner = CellRunner(
            state,
            pool,
            self._store,
            files,
            controller.caught_up,
            lambda job: controller.submit(Submit(f"halt {job}", Cancel(job))),
        )

    async def serve(self) -> None:
        await self._runner.serve()

    async def answer(self, request: RuntimeData) -> CellPage:
        if not isinstance(request, CellRequest):
            raise BadInput(f"{type(request).__name__} is not a request about a cell.")
        return await self._runner.answer(request)

    def hear(self, record: RuntimeData) -> None:
        if isinstance(record, CellUpdate):
            self._runner.hear(record)

    def accepted(self, command: RuntimeData) -> None:
        if isinstance(command, ResetCells):
            self._store.forget_setup()

    def decided(self, events: Sequence[TimelineEvent]) -> None:
        self._runner.notice(events)

    def tick(self) -> None:
        self._runner.tick()
        self._hangs.tick()

    def amend(self, snapshot: Snapshot) -> Snapshot:
        state = self.controller.state
        view = CellService.of(state).view(state)
        return replace(snapshot, details={**snapshot.details, view.runtime: view})

    def close(self) -> None:
        self._store.forget_setup()


CONTROLLER = CellsController
