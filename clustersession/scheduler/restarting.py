"""An ordinary job: after any change of membership, every rank starts again."""

from clustersession.diagnosis.first_cause import first_cause, is_plain_to_see, last_resort
from clustersession.model.snapshot import Diagnosis
from clustersession.scheduler import attempts, supporting
from clustersession.scheduler.state import JobRecord, Node, State, WorkerRecord
from clustersession.scheduler.turn import Turn


def advance(turn: Turn, job: JobRecord) -> None:
    state = turn.state
    if (
        (crew := state.active_workers())
        and review(turn, job, crew)
        and _should_move(state, job, crew)
    ):
        attempts.disturb(turn, job, "its nodes changed")
        attempts.stop(crew, job.spec.grace)
    if job.outcome is None and crew:
        supporting.explain_wait(turn, job, state.active_workers())
    if job.outcome is None and is_clear(state):
        _launch(turn, job)


def is_clear(state: State) -> bool:
    """The old ranks go first: they hold the GPUs, and may be writing a checkpoint."""
    return all(w.stop_within is not None and w.status.gone for w in state.workers.values())


def review(turn: Turn, job: JobRecord, crew: list[WorkerRecord]) -> bool:
    """Whether all is well, and the job goes on."""
    deciding = [worker for worker in crew if worker.place.duty == "rank"]
    if all(worker.status.exit == 0 for worker in deciding):
        attempts.succeed(turn, job, [worker for worker in crew if worker.place.duty != "helper"])
    elif any(worker.lost for worker in crew):
        attempts.stop(crew, job.spec.grace)
    elif failures := [w.failed_at for w in crew if w.failed_at is not None]:
        _judge(turn, job, crew, min(failures))
    elif desertion := supporting.desertion(crew):
        _decide(turn, job, crew, desertion, transient=True)
    else:
        return True
    return False


def begin(turn: Turn, job: JobRecord, nodes: list[Node], port: int) -> None:
    placed = attempts.placements(job, nodes, port)
    seated = [(attempts.add_worker(turn.state, node, place), place.seat) for node, place in placed]
    attempts.begin_attempt(turn, job, seated)


def _judge(turn: Turn, job: JobRecord, crew: list[WorkerRecord], since: float) -> None:
    outcomes = attempts.outcomes_of(supporting.suspects(crew))
    diagnosis, transient = first_cause(outcomes), False
    lingering = any(worker.alive for worker in crew)
    if diagnosis is None:
        # The ranks that are still there, or a node that is not, may yet show the cause.
        patience = attempts.PLAIN_SECONDS if is_plain_to_see(outcomes) else attempts.ECHO_SECONDS
        if not turn.passed(since + (patience if lingering else attempts.SETTLE_SECONDS)):
            return
        helpers = supporting.helpers_failure(crew)
        diagnosis = helpers or last_resort(outcomes)
        is_bug = diagnosis.kind in ("cannot_start", "exit")
        is_bug |= any(outcome.status.exit == 0 for outcome in outcomes)
        transient = not is_bug and any([helpers, *(w.signal for w in outcomes)])
    transient |= supporting.lost_a_server(crew, diagnosis, since - job.attempt_since)
    patience = attempts.VERDICT_SECONDS if lingering else attempts.SETTLE_SECONDS
    settled_at = since + max(patience, supporting.time_for_nodes(turn.state, crew))
    _decide(turn, job, crew, diagnosis, transient, settled_at)


def _decide(
    turn: Turn,
    job: JobRecord,
    crew: list[WorkerRecord],
    diagnosis: Diagnosis,
    transient: bool,
    settled_at: float = 0.0,
) -> None:
    if attempts.may_restart(turn, job, diagnosis, transient):
        attempts.charge(turn, job, diagnosis)
        attempts.stop(crew, job.spec.grace)
    elif turn.passed(settled_at):
        attempts.fail(turn, job, diagnosis)


def _should_move(state: State, job: JobRecord, crew: list[WorkerRecord]) -> bool:
    own = {worker.node for worker in crew}
    if any(worker.alive and not state.nodes[worker.node].usable for worker in crew):
        return True
    if not all(w.alive for w in crew if w.place.duty == "rank"):  # it is finishing
        return False
    nodes = attempts.candidates(state, job)
    if len(nodes) == len(own) or not _is_whole(state, job, nodes):
        return False
    # A few roles leave some nodes without work.
    return not nodes or len({part.node for part in attempts.parts_on(job, nodes)}) != len(own)


def _is_whole(state: State, job: JobRecord, nodes: list[Node]) -> bool:
    """Whether to start on these, where more nodes are moments away and would mean a restart."""
    if job.spec.size is None:
        return len(nodes) == state.wanted
    booting = any(node.phase == "booting" for node in state.nodes.values())
    return len(nodes) == job.spec.size[1] or not booting


def _launch(turn: Turn, job: JobRecord) -> None:
    state = turn.state
    nodes = attempts.candidates(state, job)
    need = job.spec.size[0] if job.spec.size else max(1, state.wanted)
    if len(nodes) < need:
        job.waiting = attempts.shortage(state, len(nodes), need)
    elif job.attempt == 0 and not _is_whole(state, job, nodes):
        job.waiting = "More of its nodes are about to be ready."
    elif silent := [node.name for node in nodes if node.silent]:
        job.waiting = f"{silent[0]} does not answer."
    elif port := attempts.take_port(nodes[0]):
        begin(turn, job, nodes, port)
