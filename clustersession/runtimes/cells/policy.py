"""A cell as a job. Its ranks run inside the cell workers, and are never started again: that would
run the cell twice in one namespace. From its elastic loop on, it regroups like any job.
"""

from dataclasses import replace

from clustersession.diagnosis.first_cause import first_cause, last_resort
from clustersession.model.orders import Placement, Seat
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.snapshot import Diagnosis
from clustersession.model.specs import JobSpec, Program
from clustersession.runtimes.cells import messages
from clustersession.runtimes.cells.messages import CellBecameJob, CellJobOptions, CellRankConfig
from clustersession.runtimes.cells.service import CellService
from clustersession.runtimes.ddp import policy as ddp
from clustersession.scheduler import attempts
from clustersession.scheduler.policy import PlacedWorker, Plan, PlanContext, Policy
from clustersession.scheduler.state import JobRecord, Node, State, WorkerRecord
from clustersession.scheduler.turn import Turn


class CellsPolicy(Policy):
    owns_processes = shares_session = False

    def plan(self, job: JobSpec, me: PlacedWorker, context: PlanContext) -> Plan:
        return replace(ddp.POLICY.plan(job, me, context), config=me.config)

    def can_join(self, state: State, node: Node, place: Placement) -> bool:
        return self.config_for(state, node, place) is not None

    def config_for(self, state: State, node: Node, place: Placement) -> CellRankConfig | None:
        host = CellService.of(state).worker_at(node.name, place.local_rank)
        return CellRankConfig(host.id) if host else None

    def advance(self, turn: Turn, job: JobRecord) -> None:
        assert isinstance(job.spec.options, CellJobOptions)
        workers, begun_in = job.active_workers(), job.spec.options.begun_in
        if job.attempt == 0:
            _begin(turn, job, begun_in)
        elif len(workers) < len(begun_in) or any(worker.lost for worker in workers):
            lost = next((attempts.outcome_of(worker) for worker in workers if worker.lost), None)
            cause = job.disturbance.cause if job.disturbance else "a rank was lost"
            rank, node = (lost.rank, lost.node) if lost else (None, None)
            attempts.fail(turn, job, _loss(cause, rank, node))
        elif all(worker.status.exit == 0 for worker in workers):
            attempts.succeed(turn, job, workers)
        elif failures := [w.failed_at for w in workers if w.failed_at is not None]:
            _judge(turn, job, workers, min(failures))

    def obey(self, turn: Turn, command: RuntimeData) -> None:
        if isinstance(command, messages.ResetCells):
            CellService.of(turn.state).reset(turn)

    def observe(self, turn: Turn, event: RuntimeData) -> None:
        state, service = turn.state, CellService.start(turn)
        match event:
            case messages.CellsWanted():
                service.wanted, service.failed_starts = True, []
            case messages.Replayed(worker):
                service.replayed.append(worker)
            case messages.Reseat():
                service.reseat(state)
            case messages.CellWaiting(waiting):
                service.waiting = waiting
            case messages.CellRunning(cell):
                service.running, service.waiting, state.idle_since = cell, False, None
                if cell is not None and not service.running_job(state):
                    service.jobs_before = state.jobs_made
            case CellBecameJob():
                _add_job(turn, event)
                service.jobs_before = state.jobs_made


def _add_job(turn: Turn, event: CellBecameJob) -> None:
    program = Program("cell", "", folder=event.folder, home=event.folder)
    options = CellJobOptions(event.workers)
    spec = JobSpec(f"cell {event.cell}", program, event.runtime, options=options)
    job = JobRecord(turn.state.jobs_made + 1, spec)
    turn.state.jobs.append(job)
    turn.note("job_submitted", f"Cell {event.cell} runs as job {job.id}.", job=job.id)
    if turn.state.stopping:
        attempts.conclude(turn, job, "cancelled")


def _begin(turn: Turn, job: JobRecord, begun_in: tuple[int, ...]) -> None:
    state, service = turn.state, CellService.of(turn.state)
    live = {worker.id: worker for worker in service.active_workers()}
    for rank, id in enumerate(begun_in):
        if id not in live:
            ending = service.endings.get(id, "a rank was lost")
            attempts.fail(turn, job, _loss(ending.rstrip("."), rank, None))
            return
    hosts = [live[id] for id in begun_in]
    leader = state.nodes[hosts[0].node]
    if port := attempts.take_port(leader):
        seated = []
        for rank, host in enumerate(hosts):
            seat = Seat(1, rank, len(hosts), leader.address, port)
            place = replace(host.place, seat=seat)
            seated.append((attempts.add_worker(state, job, state.nodes[host.node], place), seat))
        attempts.begin_attempt(turn, job, seated)


def _judge(turn: Turn, job: JobRecord, workers: list[WorkerRecord], since: float) -> None:
    outcomes = attempts.outcomes_of(workers)
    patience = attempts.ECHO_SECONDS if any(w.alive for w in workers) else attempts.SETTLE_SECONDS
    if diagnosis := first_cause(outcomes):
        attempts.fail(turn, job, diagnosis)
    elif turn.passed(since + patience):
        attempts.fail(turn, job, last_resort(outcomes))


def _loss(cause: str, rank: int | None, node: str | None) -> Diagnosis:
    return Diagnosis(
        "node_lost",
        rank,
        node,
        f"The cell was cut short, since {cause}.",
        advice="Only an elastic loop goes on without a rank. The others keep their variables.",
    )


POLICY = CellsPolicy()
