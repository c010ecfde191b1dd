"""Who is to blame in an MPI job, where one failure makes mpirun end every other process."""

import re

from clustersession.diagnosis.first_cause import first_cause, last_resort
from clustersession.model.snapshot import Diagnosis
from clustersession.runtimes.mpi.messages import MpiStatus
from clustersession.scheduler import attempts
from clustersession.scheduler.state import WorkerRecord

_ABORT = re.compile(r"MPI_ABORT was invoked on rank (\d+) in communicator MPI_COMM_WORLD")
_EVIDENCE_LINES = 20


def suspects(workers: list[WorkerRecord]) -> list[WorkerRecord]:
    return [worker for worker in workers if not _follows_others(worker)]


def explain_others(workers: list[WorkerRecord]) -> Diagnosis | None:
    if any(worker.failed_at is not None for worker in suspects(workers)):
        return None
    ranks = [worker for worker in workers if worker.place.kind != "helper"]
    aborted = _ABORT.findall("".join(worker.status.tail for worker in workers))
    if origin := next((w for w in ranks if str(w.place.seat.rank) in aborted), None):
        culprit = attempts.outcome_of(origin)
        summary = f"Rank {culprit.rank} on {culprit.node} called MPI_Abort."
        return Diagnosis("exit", culprit.rank, culprit.node, summary, culprit.text)
    if any(rank.status.exit == 0 for rank in ranks):
        return None
    failed = [worker for worker in workers if worker.failed_at is not None]
    if all(worker.place.kind != "helper" for worker in failed):  # so mpirun did not end them
        outcomes = attempts.outcomes_of(failed)
        return first_cause(outcomes) or last_resort(outcomes)
    last = max(failed, key=lambda w: (w.place.kind == "helper", bool(w.status.tail), w.id))
    lines = attempts.outcome_of(last).text.splitlines()
    evidence = "\n".join([line for line in lines if line.strip("- ")][-_EVIDENCE_LINES:])
    if all(rank.status.pid for rank in ranks):
        summary = "mpirun gave the attempt up, and no rank shows a cause."
        return Diagnosis("unknown", None, None, summary, evidence, certainty="unsure")
    summary = f"{last.place.role} on {last.node} exited before the ranks had started."
    return Diagnosis("cannot_start", None, last.node, summary, evidence)


def _follows_others(worker: WorkerRecord) -> bool:
    """mpirun, its daemons and the ranks that it dismisses exit when any other process fails."""
    if worker.place.kind == "helper":
        return not worker.status.refusal and attempts.outcome_of(worker).signal is None
    return worker.status.details_as(MpiStatus).dismissed
