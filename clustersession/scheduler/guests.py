"""A cell as a job. Its ranks are guests of the cell workers, and are never started again: that
would run the cell twice in one namespace. From its elastic loop on, it regroups like any job.
"""

from dataclasses import replace

from clustersession.diagnosis.first_cause import first_cause, last_resort
from clustersession.model.orders import Seat
from clustersession.model.snapshot import Diagnosis
from clustersession.scheduler import attempts, cells
from clustersession.scheduler.state import JobRecord, WorkerRecord
from clustersession.scheduler.turn import Turn


def advance(turn: Turn, job: JobRecord) -> None:
    if job.attempt == 0:
        _lodge(turn, job)
        return
    crew = turn.state.active_workers()
    if len(crew) < len(job.begun_in) or any(worker.lost for worker in crew):
        lost = next((attempts.outcome_of(worker) for worker in crew if worker.lost), None)
        cause = job.disturbance.cause if job.disturbance else "a rank was lost"
        rank, node = (lost.rank, lost.node) if lost else (None, None)
        attempts.fail(turn, job, _loss(cause, rank, node))
    elif all(worker.status.exit == 0 for worker in crew):
        attempts.succeed(turn, job, crew)
    elif failures := [w.failed_at for w in crew if w.failed_at is not None]:
        _judge(turn, job, crew, min(failures))


def _lodge(turn: Turn, job: JobRecord) -> None:
    state, live = turn.state, {worker.id: worker for worker in cells.active_workers(turn.state)}
    for rank, number in enumerate(job.begun_in):
        if number not in live:
            fate = state.cells.fates.get(number, "a rank was lost")
            attempts.fail(turn, job, _loss(fate.rstrip("."), rank, None))
            return
    workers = [live[number] for number in job.begun_in]
    leader = state.nodes[workers[0].node]
    if port := attempts.take_port(leader):
        seated = []
        for rank, worker in enumerate(workers):
            seat = Seat(1, rank, len(workers), leader.address, port)
            guest = attempts.add_worker(
                state, state.nodes[worker.node], replace(worker.place, seat=seat)
            )
            guest.inside = worker.id
            seated.append((guest, seat))
        attempts.begin_attempt(turn, job, seated)


def _judge(turn: Turn, job: JobRecord, crew: list[WorkerRecord], since: float) -> None:
    outcomes = attempts.outcomes_of(crew)
    patience = attempts.ECHO_SECONDS if any(w.alive for w in crew) else attempts.SETTLE_SECONDS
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
