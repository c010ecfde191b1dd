"""What servers and helpers mean for an ordinary job, beside the ranks that decide it."""

import re

from clustersession.diagnosis.first_cause import first_cause, last_resort
from clustersession.model.snapshot import Diagnosis
from clustersession.scheduler import attempts
from clustersession.scheduler.orders import plans
from clustersession.scheduler.state import JobRecord, State, WorkerRecord
from clustersession.scheduler.turn import Turn

_QUIET_SECONDS = 3.0  # a shorter wait is part of any start
_PROBE_SECONDS = 3.0  # for the nodes to have probed each other once more
_LAST_WORDS = 20
_SERVING_SECONDS = 30.0  # for a server that we cannot see to be ready, as on a port of its own


def explain_wait(turn: Turn, job: JobRecord, crew: list[WorkerRecord]) -> None:
    """Say what a process is held back for."""
    job.waiting = ""
    unstarted = any(worker.status.pid is None for worker in crew)
    if unstarted and turn.passed(job.attempt_since + _QUIET_SECONDS):
        held = [(w, p) for w, p in plans(turn.state, job, turn.state.workers, "") if p.waits_for]
        if held:
            worker, plan = held[-1]
            job.waiting = f"{worker.place.role or 'A rank'} waits for {plan.waits_for}."


def suspects(crew: list[WorkerRecord]) -> list[WorkerRecord]:
    """Those whose failure may be their own."""
    servers = (attempts.outcome_of(w) for w in crew if w.place.duty == "server")
    if any(server.signal for server in servers):  # its clients' errors can overtake word of that
        return [w for w in crew if w.place.duty == "server" or attempts.outcome_of(w).signal]
    return [worker for worker in crew if not _follows_others(worker)]


def time_for_nodes(state: State, crew: list[WorkerRecord]) -> float:
    """A program can fail in any words over a node that is about to be found dead."""
    nodes = (state.nodes[worker.node] for worker in crew if worker.alive)
    if state.cut_since is not None or any(node.silent for node in nodes):
        return attempts.ECHO_SECONDS
    return _PROBE_SECONDS if any(w.alive and w.place.duty == "server" for w in crew) else 0.0


def desertion(crew: list[WorkerRecord]) -> Diagnosis | None:
    server = next((worker for worker in crew if worker.status.prepared.deserted), None)
    if server is None:
        return None
    return Diagnosis(
        "exit",
        server.place.seat.rank,
        server.node,
        f"{server.place.role} on {server.node} exited with status 0, and the job went on.",
        advice="If the others do not need it to the end, leave its role out of `servers`.",
    )


def lost_a_server(crew: list[WorkerRecord], diagnosis: Diagnosis, lasted: float) -> bool:
    """One that fails before it has ever served would only fail again."""
    servers = (w for w in crew if w.place.duty == "server" and w.place.seat.rank == diagnosis.rank)
    return any(w.status.prepared.ready or lasted > _SERVING_SECONDS for w in servers)


def helpers_failure(crew: list[WorkerRecord]) -> Diagnosis | None:
    """What can be said when only those have failed that follow others."""
    ranks = [worker for worker in crew if worker.place.duty != "helper"]
    if any(w.failed_at is not None for w in suspects(crew)):
        return None
    said = "".join(worker.status.tail for worker in crew)
    aborted = re.findall(
        r"MPI_ABORT was invoked on rank (\d+) in communicator MPI_COMM_WORLD", said
    )
    if origin := next((w for w in ranks if str(w.place.seat.rank) in aborted), None):
        culprit = attempts.outcome_of(origin)
        summary = f"Rank {culprit.rank} on {culprit.node} called MPI_Abort."
        return Diagnosis("exit", culprit.rank, culprit.node, summary, culprit.text)
    if any(w.status.exit == 0 for w in ranks):
        return None
    failed = [w for w in crew if w.failed_at is not None]
    if all(
        worker.place.duty != "helper" for worker in failed
    ):  # so it was their own doing after all
        outcomes = attempts.outcomes_of(failed)
        return first_cause(outcomes) or last_resort(outcomes)
    last = max(failed, key=lambda w: (w.place.duty == "helper", bool(w.status.tail), w.id))
    lines = attempts.outcome_of(last).text.splitlines()
    evidence = "\n".join([line for line in lines if line.strip("- ")][-_LAST_WORDS:])
    if all(worker.status.pid for worker in ranks):
        summary = "mpirun gave the attempt up, and no rank shows a cause."
        return Diagnosis("unknown", None, None, summary, evidence)
    summary = f"{last.place.role} on {last.node} exited before the ranks had started."
    return Diagnosis("cannot_start", None, last.node, summary, evidence)


def _follows_others(worker: WorkerRecord) -> bool:
    """mpirun, its daemons and the ranks that it dismisses exit over any trouble of another's."""
    status = worker.status
    if worker.place.duty == "helper":
        return not status.refusal and attempts.outcome_of(worker).signal is None
    return status.prepared.dismissed
