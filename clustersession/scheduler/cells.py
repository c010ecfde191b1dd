"""Keeps a cell worker in each rank's place. The cells themselves bypass the machine."""

from dataclasses import replace

from clustersession.diagnosis.first_cause import first_cause
from clustersession.diagnosis.outcomes import RankOutcome
from clustersession.model.errors import BadInput
from clustersession.model.orders import NO_JOB, Label, Seat
from clustersession.model.specs import JobSpec, Program
from clustersession.model.words import counted
from clustersession.scheduler import attempts
from clustersession.scheduler.events import CellEvent, CellsWanted, Primed, Promoted, Reseat
from clustersession.scheduler.state import JobRecord, Node, State, WorkerRecord
from clustersession.scheduler.turn import Turn

START_TRIES = 3
_SERVICE = JobSpec("cells", Program("module", "clustersession.runtimes.cells.worker", warm=True))


def reconcile(turn: Turn) -> None:
    state, cells = turn.state, turn.state.cells
    for worker in list(cells.workers.values()):
        if not worker.alive and worker.stop_within is None:
            _mourn(turn, worker)
        if worker.status.gone:
            del cells.workers[worker.id]
    cells.primed = [number for number in cells.primed if number in cells.workers]
    if cells.wanted and len(cells.failed_starts) < START_TRIES:
        taken = {(worker.node, worker.place.local_rank) for worker in cells.workers.values()}
        usable = [node for node in state.nodes.values() if node.usable]
        for node, place in attempts.placements(as_job(state), usable, port=0):
            if (node.name, place.local_rank) not in taken:
                worker = attempts.new_worker(state, node, place)
                cells.workers[worker.id] = worker


def observe(turn: Turn, event: CellEvent) -> None:
    state = turn.state
    match event:
        case CellsWanted():
            state.cells.wanted, state.cells.failed_starts = True, []
        case Primed(worker):
            state.cells.primed.append(worker)
        case Reseat():
            _reseat(state)
        case Promoted(cell, folder, workers):
            spec = JobSpec(f"cell {cell}", Program("cell", "", folder=folder, home=folder))
            job = JobRecord(len(state.jobs) + 1, spec, cell=cell, begun_in=workers)
            state.jobs.append(job)
            turn.note("job_submitted", f"Cell {cell} runs as job {job.id}.", job=job.id)
            if state.stopping:
                attempts.conclude(turn, job, "cancelled")


def mark_running(state: State, cell: int | None) -> None:
    """This takes no turn, which would cost more than a short cell does. A Tick may come later."""
    state.cells.running, state.idle_since = cell, None
    state.cells.latest |= cell is not None


def reset(turn: Turn) -> None:
    cells, job = turn.state.cells, turn.state.current_job
    if job and job.cell:
        raise BadInput(f"Job {job.id} ({job.spec.name}) runs in the cell workers; cancel it first.")
    for worker in cells.workers.values():
        cells.fates[worker.id] = "The cell workers were reset."
    attempts.stop(cells.workers.values(), within=0)
    cells.wanted = False
    turn.note("cells_reset", "The cell workers, their variables and the setup cells are gone.")


def lose_node(state: State, node: Node, cause: str) -> None:
    for worker in list(state.cells.workers.values()):
        if worker.node == node.name:
            state.cells.fates.setdefault(worker.id, f"{cause}.")
            del state.cells.workers[worker.id]


def as_job(state: State) -> JobRecord:
    return JobRecord(NO_JOB, _SERVICE, attempt=state.cells.attempt)


def label_of(worker: WorkerRecord) -> Label:
    seat = worker.seat
    return Label(NO_JOB, seat.attempt if seat else 0, (seat or worker.place.seat).rank)


def active_workers(state: State) -> list[WorkerRecord]:
    """The live cell workers in rank order: the oldest first, so that survivors keep theirs."""
    return [worker for worker in state.cells.workers.values() if worker.stop_within is None]


def worker_at(state: State, node: str, local_rank: int) -> WorkerRecord | None:
    found = (w for w in active_workers(state) if (w.node, w.place.local_rank) == (node, local_rank))
    return next(found, None)


def is_at_work_on(state: State, node: Node) -> bool:
    """Whether a cell runs there that a graceful change should wait for. Jobs have their own way."""
    job = state.current_job
    if state.cells.running is None or state.stopping or (job and job.cell):
        return False
    return any(worker.node == node.name and worker.seat for worker in active_workers(state))


def refusal(state: State) -> str | None:
    """Why no cell can run, until the user does something about it."""
    if state.stopping:
        return f"Session {state.spec.name!r} has been stopped; start a new one."
    if job := state.current_job:
        live = "`%%cluster --live` and job.eval() run code inside it. " * bool(job.elastic)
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
    workers = active_workers(state)
    if len(usable) > state.wanted or not all(state.nodes[w.node].usable for w in workers):
        return "Nodes are leaving."
    primed = set(state.cells.primed)
    if replaying := next((worker for worker in workers if worker.id not in primed), None):
        return (
            f"A new rank on {replaying.node} is starting, and replaying any pushes and setup "
            "cells. `logs` has their output, and `reset` forgets them."
        )
    whole = workers and len(workers) == sum(attempts.facts_of(node).ranks for node in usable)
    return None if whole else "New ranks are starting."


def _mourn(turn: Turn, worker: WorkerRecord) -> None:
    cells, rank = turn.state.cells, label_of(worker).rank
    # Its stderr may hold the traceback of any earlier cell.
    cause = first_cause([RankOutcome(rank, worker.node, replace(worker.status, tail=""))])
    fate = cause.summary if cause else f"Rank {rank} on {worker.node} exited."
    cells.fates[worker.id] = f"{fate} {cause.advice}".strip() if cause else fate
    if worker.id not in cells.primed:
        cells.failed_starts.append(f"{cells.fates[worker.id]}\n{worker.status.tail}".strip())
    turn.note("cell_worker_lost", f"{fate} Its variables are lost.", worker.node)
    attempts.stop([worker], within=0)


def _reseat(state: State) -> None:
    cells, workers = state.cells, active_workers(state)
    if workers and (port := attempts.take_port(leader := state.nodes[workers[0].node])):
        cells.attempt += 1
        cells.fates.clear()
        for rank, worker in enumerate(workers):
            worker.seat = Seat(cells.attempt, rank, len(workers), leader.address, port)
