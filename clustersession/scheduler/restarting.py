"""An ordinary job: after any change of membership, every rank starts again."""

from clustersession.diagnosis.first_cause import first_cause, is_plain_to_see, last_resort
from clustersession.model.snapshot import Diagnosis
from clustersession.scheduler import attempts, planned_restarts
from clustersession.scheduler.orders import plans
from clustersession.scheduler.policy import Policy
from clustersession.scheduler.state import JobRecord, Node, State, WorkerRecord
from clustersession.scheduler.turn import Turn

_QUIET_SECONDS = 3.0  # a shorter wait is part of any start
_PROBE_SECONDS = 3.0  # for the nodes to have probed each other once more


class RestartingPolicy(Policy):
    """The base of most runtimes. Its hooks say which process is to blame for a failure."""

    def advance(self, turn: Turn, job: JobRecord) -> None:
        state, workers = turn.state, job.active_workers()
        is_well = bool(workers) and review(self, turn, job, workers)
        if is_well and turn.changes_nodes:
            planned_restarts.announce(turn, job, workers)
        if not (is_well and _should_move(state, job, workers)):
            job.awaits_saves_since = None
        elif planned_restarts.saves_are_finished(turn, job, workers):
            job.awaits_saves_since = None
            attempts.disturb(turn, job, "its nodes changed")
            attempts.stop(workers, job.spec.grace)
        if job.outcome is None and workers:
            _explain_wait(turn, job)
        if job.outcome is None and is_clear(job):
            _launch(turn, job)

    def suspects(self, workers: list[WorkerRecord]) -> list[WorkerRecord]:
        """The workers whose failure may be their own, and not a result of another's."""
        return workers

    def explain_others(self, workers: list[WorkerRecord]) -> Diagnosis | None:
        """A diagnosis for when processes have failed, and none of them is a suspect."""
        return None

    def find_fault(self, workers: list[WorkerRecord]) -> Diagnosis | None:
        """A reason to start again although no process has failed."""
        return None

    def is_transient(self, workers: list[WorkerRecord], cause: Diagnosis, lasted: float) -> bool:
        """Whether another attempt may succeed, though such a cause usually comes again."""
        return False


def is_clear(job: JobRecord) -> bool:
    """The old ranks go first: they hold the GPUs, and may be writing a checkpoint."""
    return all(w.stop_within is not None and w.status.gone for w in job.workers.values())


def review(
    policy: RestartingPolicy, turn: Turn, job: JobRecord, workers: list[WorkerRecord]
) -> bool:
    """Whether all is well, and the job goes on."""
    deciding = [worker for worker in workers if worker.place.kind == "rank"]
    if all(worker.status.exit == 0 and worker.failed_at is None for worker in deciding):
        attempts.succeed(turn, job, [worker for worker in workers if worker.place.kind != "helper"])
    elif any(worker.lost for worker in workers):
        attempts.stop(workers, job.spec.grace)
    elif failures := [w.failed_at for w in workers if w.failed_at is not None]:
        _judge(policy, turn, job, workers, min(failures))
    elif fault := policy.find_fault(workers):
        _decide(turn, job, workers, fault, transient=True)
    else:
        return True
    return False


def begin(turn: Turn, job: JobRecord, nodes: list[Node], port: int) -> None:
    beside = attempts.nodes_of_other_jobs(turn.state, job, nodes)
    seated = [
        (attempts.add_worker(turn.state, job, node, place), place.seat)
        for node, place in attempts.placements(job, nodes, port, beside)
    ]
    attempts.begin_attempt(turn, job, seated)


def _judge(
    policy: RestartingPolicy, turn: Turn, job: JobRecord, workers: list[WorkerRecord], since: float
) -> None:
    outcomes = attempts.outcomes_of(policy.suspects(workers))
    diagnosis, transient = first_cause(outcomes), False
    lingering = any(worker.alive for worker in workers)
    if diagnosis is None:
        # The ranks that are still there, or a node that is not, may yet show the cause.
        patience = attempts.PLAIN_SECONDS if is_plain_to_see(outcomes) else attempts.ECHO_SECONDS
        if not turn.passed(since + (patience if lingering else attempts.SETTLE_SECONDS)):
            return
        indirect = policy.explain_others(workers)
        diagnosis = indirect or last_resort(outcomes)
        is_bug = diagnosis.kind in ("cannot_start", "exit")
        is_bug |= any(outcome.status.exit == 0 for outcome in outcomes)
        transient = not is_bug and any([indirect, *(w.signal for w in outcomes)])
    transient |= policy.is_transient(workers, diagnosis, since - job.attempt_since)
    patience = attempts.VERDICT_SECONDS if lingering else attempts.SETTLE_SECONDS
    settled_at = since + max(patience, _time_to_find_dead_nodes(turn.state, workers))
    _decide(turn, job, workers, diagnosis, transient, settled_at)


def _decide(
    turn: Turn,
    job: JobRecord,
    workers: list[WorkerRecord],
    diagnosis: Diagnosis,
    transient: bool,
    settled_at: float = 0.0,
) -> None:
    if attempts.may_restart(turn, job, diagnosis, transient):
        attempts.charge(turn, job, diagnosis)
        attempts.stop(workers, job.spec.grace)
    elif turn.passed(settled_at):
        attempts.fail(turn, job, diagnosis)


def _time_to_find_dead_nodes(state: State, workers: list[WorkerRecord]) -> float:
    """A program can fail in any words over a node that is about to be found dead."""
    nodes = (state.nodes[worker.node] for worker in workers if worker.alive)
    if state.cut_since is not None or any(node.silent for node in nodes):
        return attempts.ECHO_SECONDS
    return _PROBE_SECONDS if any(w.alive and w.place.kind == "server" for w in workers) else 0.0


def _explain_wait(turn: Turn, job: JobRecord) -> None:
    """Say what a process is held back for."""
    state, job.waiting = turn.state, ""
    unstarted = any(worker.status.pid is None for worker in job.active_workers())
    if unstarted and turn.passed(job.attempt_since + _QUIET_SECONDS):
        for worker, plan in plans(state, job, job.workers, ""):
            if plan.waits_for:
                job.waiting = f"{worker.place.role or 'A rank'} waits for {plan.waits_for}."


def _should_move(state: State, job: JobRecord, workers: list[WorkerRecord]) -> bool:
    own = {worker.node for worker in workers}
    if any(worker.alive and not state.nodes[worker.node].usable for worker in workers):
        return True
    if not all(w.alive for w in workers if w.place.kind == "rank"):  # it is finishing
        return False
    nodes = attempts.candidates(state, job)
    if len(nodes) == len(own) or not _is_whole(state, job, nodes):
        return False
    # A few roles leave some nodes without work.
    return not nodes or len({part.node for part in attempts.processes_on(job, nodes)}) != len(own)


def _is_whole(state: State, job: JobRecord, nodes: list[Node]) -> bool:
    """Whether to start on these, where more nodes are moments away and would mean a restart."""
    if job.spec.size is None:
        return len(nodes) == state.wanted
    booting = any(node.phase == "booting" and not node.spare for node in state.nodes.values())
    return len(nodes) == job.share or not booting


def _launch(turn: Turn, job: JobRecord) -> None:
    state = turn.state
    nodes = attempts.candidates(state, job)
    need = job.spec.size[0] if job.spec.size else max(1, state.wanted)
    if len(nodes) < need:
        job.waiting = attempts.shortage_of(state, job, len(nodes), need)
    elif job.attempt == 0 and not _is_whole(state, job, nodes):
        job.waiting = "More of its nodes are about to be ready."
    elif silent := [node.name for node in nodes if node.silent]:
        job.waiting = f"{silent[0]} does not answer."
    elif port := attempts.take_port(nodes[0]):
        begin(turn, job, nodes, port)
