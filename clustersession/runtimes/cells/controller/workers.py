"""The cell workers: what each was last told, what it has answered, and their process group."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from clustersession.controller.runtimes import Post
from clustersession.model.errors import ClusterError
from clustersession.protocol import frames
from clustersession.protocol.agent import ToWorker
from clustersession.runtimes.cells.controller.cell_files import CellFiles
from clustersession.runtimes.cells.messages import (
    Assignment,
    Cell,
    CellUpdate,
    Finished,
    Prompt,
    Regroup,
    Replay,
    Replayed,
    Reseat,
)
from clustersession.runtimes.cells.service import CellService
from clustersession.scheduler import attempts
from clustersession.scheduler.state import State, WorkerRecord

_REPLAY = 0  # a cell's assignment has its number, and a regroup's has minus its attempt


class CellWorkers:
    def __init__(
        self,
        state: State,
        files: CellFiles,
        post: Post,
        send: Callable[[str, ToWorker], None],
    ) -> None:
        self._state, self._files, self.post, self._send = state, files, post, send
        self.finished: dict[int, Finished] = {}  # by worker, as are all these
        self.prompts: dict[int, Prompt] = {}
        self.failed_replays: dict[int, str] = {}
        self.group: tuple[int, ...] = ()  # the workers of a sound process group
        self._assignments: dict[int, Assignment] = {}
        self._fetching: dict[int, asyncio.Task[None]] = {}  # their files are on their way
        self._verdicts: dict[int, str] = {}  # errors to show in place of those that a halt causes
        self._packed: tuple[Assignment | None, bytes] = (None, b"")
        self._waiters: list[tuple[Callable[[], object], asyncio.Future[None]]] = []

    def active_workers(self) -> tuple[int, ...]:
        return tuple(worker.id for worker in CellService.of(self._state).active_workers())

    def is_lost(self, worker: int) -> bool:
        found = CellService.of(self._state).workers.get(worker)
        return found is None or found.stop_within is not None

    def busy(self, workers: Iterable[int]) -> list[int]:
        return [w for w in workers if w not in self.finished and not self.is_lost(w)]

    def is_decided(self, workers: Sequence[int]) -> bool:
        """Whether all have finished, or one has failed or is lost."""
        everyone = True
        for worker in workers:
            finished = self.finished.get(worker)
            if finished.error if finished else self.is_lost(worker):
                return True
            everyone &= finished is not None
        return everyone

    def troubles(self, workers: Sequence[int], echoes: bool) -> dict[int, str]:
        """By rank: its error, or how it was lost before it had finished."""
        found = {}
        for rank, worker in enumerate(workers):
            finished = self.finished.get(worker)
            if finished and finished.error and (echoes or not finished.echo):
                found[rank] = finished.error
            elif self.is_lost(worker) and (finished is None or finished.error):
                found[rank] = CellService.of(self._state).endings.get(worker, "It was lost.")
        return found

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        if condition():
            return
        loop = asyncio.get_running_loop()
        self._waiters.append(waiter := (condition, loop.create_future()))
        alarm = None if seconds is None else loop.call_later(seconds, _resolve, waiter[1])
        try:
            await waiter[1]
        finally:
            self._waiters.remove(waiter)
            if alarm:
                alarm.cancel()

    def wake(self) -> None:
        for condition, future in self._waiters:
            if condition():
                _resolve(future)

    def hear(self, message: CellUpdate) -> bool:
        """Whether it is about the worker's present assignment."""
        worker, news, assignment = (
            message.worker,
            message.news,
            self._assignments.get(message.worker),
        )
        if assignment is None or assignment.id != message.assignment or worker in self.finished:
            return False
        if isinstance(news, Finished):
            self._finish(worker, news)
        elif isinstance(news, Prompt) and news.number > assignment.answered:
            self.prompts[worker] = news
        return True

    def replay(self, setup: Sequence[Cell]) -> None:
        """Have each new worker replay these."""
        workers = CellService.of(self._state).active_workers()
        for rank, worker in enumerate(workers):
            if (
                worker.id not in self._assignments
                and worker.id not in CellService.of(self._state).replayed
            ):
                size = max(len(workers), attempts.wanted_ranks(self._state, None) or 0)
                self._assign(worker, Assignment(_REPLAY, Replay(tuple(setup), rank, size)))

    def run(self, cell: Cell, workers: Sequence[int]) -> None:
        assignment = Assignment(cell.number, cell)
        for worker in workers:
            if not self.is_lost(worker):
                self._assign(CellService.of(self._state).workers[worker], assignment)
        for table in (self.finished, self.prompts, self._assignments):
            for worker in table.keys() - CellService.of(self._state).workers.keys() - set(workers):
                del table[worker]

    async def regroup(self) -> dict[int, str]:
        """Seat the workers anew. Returns what went wrong on each rank, if anything did."""
        service, attempt = CellService.of(self._state), CellService.of(self._state).attempt
        self.group = ()
        self.post(Reseat(), "now")  # the new seats must reach the agents before the next cell
        await asyncio.sleep(0 if service.attempt > attempt else 0.05)  # orders go first
        seated = [w for w in service.workers.values() if w.seat and w.seat.attempt > attempt]
        workers = tuple(worker.id for worker in seated)
        if (
            not workers
            or workers != self.active_workers()
            or _leader_has_moved(self._state, seated[0])
        ):
            return {}
        for worker in seated:
            assert worker.seat is not None
            interface = self._state.nodes[worker.node].interface
            task = Regroup(worker.seat, interface.name if interface else "")
            self._assign(worker, Assignment(-service.attempt, task))
        await self.until(lambda: self.is_decided(workers))
        if not self.troubles(workers, echoes=True):
            self.group = (
                () if any(self._assignments[worker].halts for worker in workers) else workers
            )
            return {}
        self.halt(workers, patience=0)
        await self.until(lambda: not self.busy(workers))
        return self.troubles(workers, echoes=False) or self.troubles(workers, echoes=True)

    def halt(self, workers: Iterable[int], patience: float) -> None:
        self.group = ()
        for worker in self.busy(workers):
            self.prompts.pop(worker, None)
            if worker in self._fetching:
                self._fetching.pop(worker).cancel()
                self._finish(worker, Finished("It was halted before it began.", echo=True))
            elif worker in self._assignments:
                self.amend(worker, halts=self._assignments[worker].halts + 1, patience=patience)

    def fail(self, workers: Sequence[int], error: str) -> None:
        self._verdicts.update(dict.fromkeys(self.busy(workers), error))
        self.halt(workers, patience=0)

    def amend(self, worker: int, **changes: Any) -> None:
        assignment = replace(self._assignments[worker], **changes)
        if assignment != self._assignments[worker] and worker not in self._fetching:
            self._deliver(worker, assignment)

    def _assign(self, worker: WorkerRecord, assignment: Assignment) -> None:
        node, task = self._state.nodes[worker.node], assignment.task
        self.finished.pop(worker.id, None)
        ready = self._files.as_it_is(node, task) if isinstance(task, Cell) else None
        if ready or isinstance(task, Regroup):
            self._deliver(
                worker.id,
                replace(assignment, task=ready) if ready and ready is not task else assignment,
            )
        else:
            self._assignments[worker.id] = assignment
            self._fetching[worker.id] = asyncio.create_task(self._fetch(worker, assignment))

    async def _fetch(self, worker: WorkerRecord, assignment: Assignment) -> None:
        task = assignment.task
        assert not isinstance(task, Regroup)
        needed = task.cells if isinstance(task, Replay) else (task,)

        try:
            brought = needed
            if not self.is_lost(worker.id):
                node = self._state.nodes[worker.node]
                brought = await self._files.bring(node, needed, isinstance(task, Replay))
        except (ClusterError, OSError) as error:
            self._finish(worker.id, Finished(f"Its files could not be sent: {error}"))
        else:
            task = replace(task, cells=brought) if isinstance(task, Replay) else brought[0]
            self._deliver(worker.id, replace(assignment, task=task))
        finally:
            self._fetching.pop(worker.id, None)

    def _deliver(self, worker: int, assignment: Assignment) -> None:
        self._assignments[worker] = assignment
        if not self.is_lost(worker):
            node = CellService.of(self._state).workers[worker].node
            if self._packed[0] is not assignment:  # most go to every worker alike
                self._packed = (assignment, frames.pack(assignment))
            self._send(node, ToWorker(worker, assignment.id, self._packed[1]))

    def _finish(self, worker: int, finished: Finished) -> None:
        if verdict := self._verdicts.pop(worker, None):
            finished = Finished(verdict)
        self.finished[worker] = finished
        self.prompts.pop(worker, None)
        if self._assignments[worker].id == _REPLAY:
            if finished.error:
                self.failed_replays[worker] = finished.error
            self.post(Replayed(worker))
        self.wake()


def _leader_has_moved(state: State, leader: WorkerRecord) -> bool:
    return leader.seat is None or leader.seat.address != state.nodes[leader.node].address


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
