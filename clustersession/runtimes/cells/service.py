"""Keeps a cell worker in each rank's place. The controller side gives them their cells."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from clustersession.diagnosis.first_cause import first_cause
from clustersession.diagnosis.outcomes import RankOutcome
from clustersession.model.errors import BadInput
from clustersession.model.orders import NO_JOB, Label, Seat, WorkerOrder
from clustersession.model.snapshot import RankView
from clustersession.model.specs import JobSpec, Program
from clustersession.model.words import counted
from clustersession.runtimes.cells.messages import CellRankConfig, CellsView, CellWorkerConfig
from clustersession.scheduler import attempts
from clustersession.scheduler.orders import OrderContext, plans, worker_order
from clustersession.scheduler.service import Service
from clustersession.scheduler.state import JobRecord, Node, State, WorkerRecord
from clustersession.scheduler.turn import Turn

START_TRIES = 3
_PROGRAM = Program("module", "clustersession.runtimes.cells.worker", warm=True)


@dataclass
class CellService(Service):
    """The workers that hold the namespaces. They start with the first cell."""

    wanted: bool = False
    workers: dict[int, WorkerRecord] = field(default_factory=dict)
    replayed: list[int] = field(default_factory=list)  # they have run the pushes and setup cells
    attempt: int = 0
    running: int | None = None  # a cell's number
    waiting: bool = False  # a cell waits for ranks that are starting
    jobs_before: int | None = None  # how many jobs there were when the latest cell began
    endings: dict[int, str] = field(default_factory=dict)  # why workers of this attempt ended
    failed_starts: list[str] = field(default_factory=list)  # since the last cell was asked for

    @property
    def all_workers(self) -> dict[int, WorkerRecord]:
        return self.workers

    @property
    def is_busy(self) -> bool:
        return self.running is not None or (self.waiting and bool(self.active_workers()))

    def active_workers(self) -> list[WorkerRecord]:
        """In rank order: the oldest first, so that survivors keep their ranks."""
        return [worker for worker in self.workers.values() if worker.stop_within is None]

    def worker_at(self, node: str, local_rank: int) -> WorkerRecord | None:
        here = (worker for worker in self.active_workers() if worker.node == node)
        return next((worker for worker in here if worker.place.local_rank == local_rank), None)

    def running_job(self, state: State) -> JobRecord | None:
        job = state.first_job
        return job if job and job.spec.runtime == self.runtime else None

    def reconcile(self, turn: Turn) -> None:
        state = turn.state
        for worker in list(self.workers.values()):
            if not worker.alive and worker.stop_within is None:
                self._record_loss(turn, worker)
            if worker.status.gone:
                del self.workers[worker.id]
        self.replayed = [id for id in self.replayed if id in self.workers]
        if self.wanted and len(self.failed_starts) < START_TRIES:
            taken = {(worker.node, worker.place.local_rank) for worker in self.workers.values()}
            usable = [node for node in state.nodes.values() if node.usable]
            for node, place in attempts.placements(self._as_job(), usable, port=0):
                if (node.name, place.local_rank) not in taken:
                    worker = attempts.new_worker(state, node, place)
                    worker.config = CellWorkerConfig()
                    self.workers[worker.id] = worker

    def lose_node(self, turn: Turn, node: Node, cause: str) -> None:
        for worker in list(self.workers.values()):
            if worker.node == node.name:
                self.endings.setdefault(worker.id, f"{cause}.")
                del self.workers[worker.id]

    def needs(self, state: State, node: Node) -> bool:
        """While a cell runs there. A cell that is a job leaves a node as any job does."""
        if self.running is None or state.stopping or self.running_job(state):
            return False
        return any(worker.node == node.name and worker.seat for worker in self.active_workers())

    def orders(self, state: State, context: OrderContext) -> Iterator[tuple[str, WorkerOrder]]:
        job = self._as_job()
        for worker, plan in plans(state, job, self.workers, context.session_id):
            order = worker_order(state, job, worker, plan, context)
            yield worker.node, replace(order, label=_label_of(worker))

    def ranks(self, state: State) -> Iterator[RankView]:
        """A worker that runs a rank of a job is shown only as that rank."""
        job = self.running_job(state)
        configs = (worker.config for worker in (job.active_workers() if job else ()))
        in_job = {config.inside for config in configs if isinstance(config, CellRankConfig)}
        when_seated = "running" if self.running else "idle"
        for worker in self.active_workers():
            label, status = _label_of(worker), worker.status
            if status.pid and worker.id not in in_job:
                word = when_seated if worker.seat else "starting"
                place = (label.job, label.attempt, label.rank, worker.node)
                yield RankView(*place, status.pid, word, status.warm)

    def view(self, state: State) -> CellsView:
        job = state.first_job
        is_script = job is not None and job is not self.running_job(state)
        is_latest = self.jobs_before == state.jobs_made and not is_script
        return CellsView(None if job else self.running, is_latest)

    def reset(self, turn: Turn) -> None:
        if job := self.running_job(turn.state):
            raise BadInput(
                f"Job {job.id} ({job.spec.name}) runs in the cell workers; cancel it first."
            )
        for worker in self.workers.values():
            self.endings[worker.id] = "The cell workers were reset."
        attempts.stop(self.workers.values(), within=0)
        self.wanted = False
        turn.note("cells_reset", "The cell workers, their variables and the setup cells are gone.")

    def reseat(self, state: State) -> None:
        workers = self.active_workers()
        if workers and (port := attempts.take_port(leader := state.nodes[workers[0].node])):
            self.attempt += 1
            self.endings.clear()
            for rank, worker in enumerate(workers):
                worker.seat = Seat(self.attempt, rank, len(workers), leader.address, port)

    def _as_job(self) -> JobRecord:
        """Cell workers are placed and started as the ranks of a job are."""
        return JobRecord(NO_JOB, JobSpec("cells", _PROGRAM, self.runtime), attempt=self.attempt)

    def _present_rank(self, state: State, worker: WorkerRecord) -> int:
        """A job's regroups give the cell workers other ranks."""
        job = self.running_job(state)
        for each in job.workers.values() if job else ():
            if each.config == CellRankConfig(worker.id):
                return attempts.outcome_of(each).rank
        return _label_of(worker).rank

    def _record_loss(self, turn: Turn, worker: WorkerRecord) -> None:
        rank = self._present_rank(turn.state, worker)
        # Its stderr may hold the traceback of any earlier cell.
        cause = first_cause([RankOutcome(rank, worker.node, replace(worker.status, tail=""))])
        ending = cause.summary if cause else f"Rank {rank} on {worker.node} exited."
        self.endings[worker.id] = f"{ending} {cause.advice}".strip() if cause else ending
        if worker.id not in self.replayed:
            self.failed_starts.append(f"{self.endings[worker.id]}\n{worker.status.tail}".strip())
        turn.note("cell_worker_lost", f"{ending} Its variables are lost.", worker.node)
        attempts.stop([worker], within=0)


def refusal(state: State) -> str | None:
    """Why no cell can run, until the user does something about it."""
    if state.stopping:
        return f"Session {state.spec.name!r} has been stopped; start a new one."
    if job := state.first_job:
        live = "`%%cluster --live` and job.eval() run code inside it. " if job.elastic else ""
        return (
            f"Job {job.id} ({job.spec.name}) is using the ranks. {live}"
            "For an ordinary cell, wait for it or cancel it."
        )
    if state.wanted == 0:
        return f"Session {state.spec.name!r} has no nodes; scale it up first."
    if state.unreplaced:
        have = state.wanted - state.unreplaced
        return (
            f"Only {have} of {counted(state.wanted, 'node')} can work. {state.problem} "
            f"Scale to {state.wanted} to ask again, or to {have} to go on with fewer."
        )
    return None


def obstacle(state: State) -> str | None:
    """What a cell has to wait for, so that it runs on all the wanted ranks."""
    usable = [node for node in state.nodes.values() if node.usable]
    if len(usable) < state.wanted:
        return attempts.shortage(state, len(usable), state.wanted)
    if silent := next((node for node in usable if node.silent), None):
        return f"{silent.name} does not answer."
    service = CellService.of(state)
    workers, replayed = service.active_workers(), set(service.replayed)
    if len(usable) > state.wanted or not all(state.nodes[w.node].usable for w in workers):
        return "Nodes are leaving."
    if replaying := next((worker for worker in workers if worker.id not in replayed), None):
        return (
            f"A new rank on {replaying.node} is starting, and replaying any pushes and setup "
            "cells. `logs` has their output, and `reset` forgets them."
        )
    whole = workers and len(workers) == sum(attempts.facts_of(node).ranks for node in usable)
    return None if whole else "New ranks are starting."


def _label_of(worker: WorkerRecord) -> Label:
    seat = worker.seat
    return Label(NO_JOB, seat.attempt if seat else 0, (seat or worker.place.seat).rank)
