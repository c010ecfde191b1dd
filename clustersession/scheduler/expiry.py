"""Allocations that end: their successors are queued in time, and the job leaves before the end."""

from clustersession.model.snapshot import Diagnosis
from clustersession.model.specs import Term
from clustersession.model.words import length_in_words
from clustersession.scheduler import attempts, elastic_failures, spares
from clustersession.scheduler.state import Drain, JobRecord, Node, WorkerRecord
from clustersession.scheduler.turn import Turn

_KILL_SECONDS = 5.0  # after a job's grace, to end it and fetch its outputs
_NOTICE_SECONDS = 30.0  # after a SIGTERM that the provider cannot explain


def _leave_at(node: Node, job: JobRecord | None) -> float | None:
    if (term := node.term) is None:
        return None
    grace = min(job.spec.grace + _KILL_SECONDS, term.seconds / 2) if job else 0
    return term.ends_at - max(term.margin, grace)


def save_at(node: Node, money_ends: float | None) -> float | None:
    """When a loop on the node must checkpoint unasked, in case there is no controller then."""
    term_ends = node.term.ends_at - node.term.margin / 2 if node.term else None
    return min(filter(None, [term_ends, money_ends]), default=None)


def review(turn: Turn) -> bool:
    """Returns whether the session has just run out of nodes for good."""
    state, wanted = turn.state, turn.state.wanted
    # All nodes leave by the longest grace, so that those of one allocation go together.
    slowest = max(state.running_jobs, key=lambda job: job.spec.grace, default=None)
    for node in state.nodes.values():
        term, deadline = node.term, _leave_at(node, slowest)
        if term is None or deadline is None or node.expired or node.phase == "releasing":
            continue
        left = f"{node.name}'s allocation ends in {length_in_words(term.ends_at - turn.now)}"
        renews = term.renew_at is not None and node.staying and not node.retiring
        if renews and turn.passed(min(deadline, term.renew_at or 0)):
            node.retiring = True
            turn.note("renewal", f"{left}, so its successor is requested.", node.name)
        if turn.passed(deadline):
            turn.note("time_limit", f"{left}, so its ranks leave it.", node.name)
            if node.staying and not node.retiring and node.spare:
                state.spares_given_up += 1
            elif node.staying and not node.retiring:
                state.wanted -= 1
            node.expired, node.drain = True, Drain("release", turn.now)
    _retire_the_succeeded(turn)
    if state.wanted < wanted:
        _fail_what_cannot_run(turn)
    return state.wanted == 0 < wanted


def recall(turn: Turn, node: Node, ends_at: float, reason: str) -> None:
    """The node is preempted. Its ranks leave now, and its replacement is requested at once."""
    left, job = max(0.0, ends_at - turn.now), turn.state.job_on(node.name)
    message = f"{node.name} is preempted in {length_in_words(left)}: {reason.rstrip('.')}."
    replaced = node.staying and turn.state.spec.auto_replace
    then = "Its ranks leave it, and it is replaced." if replaced else "Its ranks leave it."
    turn.note("preempted", f"{message} {then}", node.name)
    if node.staying and not replaced and not spares.give_up_one(turn.state) and not node.spare:
        turn.state.unreplaced += 1
        turn.state.problem = message
    workers = job.active_workers() if job else ()
    ranks = [w.seat.rank for w in workers if w.node == node.name and w.seat]
    if job and ranks and not job.outcome:
        job.diagnosis = Diagnosis("preempted", min(ranks), node.name, message)
    node.term = Term(ends_at, left, margin=left)
    node.retiring = node.expired = True
    node.drain = Drain("release", turn.now)


def take_notice(turn: Turn, node: Node, workers: list[WorkerRecord]) -> None:
    """These workers were sent SIGTERM with their node, so how they end says nothing of the job."""
    if not node.expired:
        recall(turn, node, turn.now + _NOTICE_SECONDS, "its processes were sent SIGTERM")
    job = turn.state.job_on(node.name)
    if job is None or job.outcome:
        return
    attempts.refund(turn, job, node.name)
    if job.elastic:
        for worker in workers:
            if not worker.alive and worker.phase != "left":
                elastic_failures.drop(job.elastic, worker)
    elif workers and node.term:
        left = max(0.0, node.term.ends_at - _KILL_SECONDS - turn.now)
        attempts.disturb(turn, job, f"{node.name} was preempted")
        attempts.stop(workers, min(job.spec.grace, left))
        attempts.stop(job.active_workers(), job.spec.grace)


def _retire_the_succeeded(turn: Turn) -> None:
    """Release nodes that have successors all at once, so that the job moves only once."""
    nodes = turn.state.nodes.values()
    for node in nodes:
        if node.spare and node.retiring and node.staying:
            node.drain = Drain("release", turn.now)
    if any(node.phase == "booting" and not node.spare for node in nodes):
        return
    fresh = sum(node.usable and not node.retiring for node in nodes)
    needed = max(0, turn.state.wanted - fresh)
    for node in [node for node in nodes if node.retiring and node.staying][needed:]:
        node.drain = Drain("release", turn.now)


def _fail_what_cannot_run(turn: Turn) -> None:
    for job in turn.state.jobs:
        if job.outcome is None and job.fewest_nodes > turn.state.wanted:
            saves = bool(job.elastic and not job.elastic.kept_in)
            resume = "Run it again with Loop(..., resume='always') to go on from its checkpoint. "
            job.diagnosis = Diagnosis(
                "time_limit",
                None,
                None,
                "The job was stopped just before its allocation's time limit.",
                advice=(resume if saves else "") + "Ask for more time, or for renew=True.",
            )
            attempts.conclude(turn, job, "failed")
