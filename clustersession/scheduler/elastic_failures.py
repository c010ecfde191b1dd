"""What the loss or failure of a worker means for an elastic job."""

from collections.abc import Iterable

from clustersession.diagnosis.first_cause import first_cause, last_resort, of_failed_collective
from clustersession.model.snapshot import Diagnosis
from clustersession.scheduler import attempts, files
from clustersession.scheduler.state import Elastic, JobRecord, WorkerRecord
from clustersession.scheduler.turn import Turn

JOIN_TRIES = 3
UNEXPLAINED_SECONDS = 1.0  # for word of a loss to catch up with the collective that it broke


def review(turn: Turn, job: JobRecord, elastic: Elastic) -> None:
    must_restart = any(w.loop and w.loop.must_restart for w in job.active_workers())
    for worker in job.active_workers():
        if worker.phase == "left":
            _let_go(turn, job, elastic, worker)
        elif worker.lost or must_restart:
            drop(elastic, worker)
        elif worker.phase == "stuck" and worker.alive:
            message = f"Rank {attempts.outcome_of(worker).rank} cannot leave a broken collective"
            turn.note("rank_stuck", f"{message}, and is replaced.", worker.node, job.id)
            drop(elastic, worker)
    # Causes before echoes: a cause breaks the attempt, and that explains the echoes.
    ended = [worker for worker in job.active_workers() if not worker.alive]
    for worker in sorted(
        ended, key=lambda w: (first_cause([attempts.outcome_of(w)]) is None, w.failed_at or 0)
    ):
        if job.outcome is None:
            _judge(turn, job, elastic, worker)
    if job.outcome is None and not undecided(job.active_workers()):
        _unexplained_break(turn, job, elastic)


def must_start_over(job: JobRecord) -> bool:
    """A framework's first shards are lost. Only ranks that start together can make them again."""
    if job.elastic is None or job.elastic.trained:
        return False
    # Stopped ranks count too, since their last words can make the job an elastic one again.
    loops = [worker.loop for worker in job.workers.values() if worker.loop]
    return any(loop.must_restart and loop.first_size for loop in loops)


def undecided(workers: list[WorkerRecord]) -> bool:
    """Whether a worker has ended, and it is too early to say what that means."""
    return not all(worker.alive for worker in workers)


def nodes_that_cannot_join(elastic: Elastic) -> list[str]:
    return [node for node, tries in elastic.failed_joins.items() if tries >= JOIN_TRIES]


def break_attempts(elastic: Elastic, numbers: Iterable[int]) -> None:
    elastic.broken = sorted({*elastic.broken, *numbers})
    attempts.direct(elastic, dissolved=max([elastic.directive.dissolved, *elastic.broken]))


def drop(elastic: Elastic, worker: WorkerRecord) -> None:
    break_attempts(elastic, worker.attempts)
    attempts.stop([worker], within=0)


def _let_go(turn: Turn, job: JobRecord, elastic: Elastic, worker: WorkerRecord) -> None:
    is_held = any(w.holds and w.leaving is None for w in job.active_workers())
    if worker.leaving is None:  # it was called back too late, and may have a seat
        drop(elastic, worker)
    elif is_held or not worker.alive or not files.awaits_backup(turn.state, job, worker.node):
        attempts.stop([worker], job.spec.grace)


def _judge(turn: Turn, job: JobRecord, elastic: Elastic, worker: WorkerRecord) -> None:
    workers = job.active_workers()
    is_joining = _was_joining(worker, workers)
    bystanders = 0 if is_joining else sum(peer.holds for peer in workers)
    cause = first_cause([attempts.outcome_of(worker)], bystanders)
    if is_joining:
        _failed_join(turn, job, elastic, worker, cause)
    elif cause and attempts.may_restart(turn, job, cause):
        attempts.charge(turn, job, cause)
        drop(elastic, worker)
    elif cause:
        if turn.passed((worker.failed_at or 0) + attempts.SETTLE_SECONDS):
            attempts.fail(turn, job, cause)
    elif set(worker.attempts[:1]) & set(elastic.broken):
        drop(elastic, worker)  # it ended without a peer, so that ending does not count
    elif worker.failed_at is not None:
        if turn.passed(worker.failed_at + attempts.ECHO_SECONDS):
            attempts.fail(turn, job, last_resort(attempts.outcomes_of(workers)))
    elif worker.loop is None or any(peer.phase == "broken" and peer.alive for peer in workers):
        # It exited with 0 while its peers train. Unless they have just lost another one too.
        elastic.broken_since = elastic.broken_since or turn.now
        if turn.passed(elastic.broken_since + UNEXPLAINED_SECONDS):
            attempts.fail(turn, job, last_resort([attempts.outcome_of(worker)]))


def _was_joining(worker: WorkerRecord, workers: list[WorkerRecord]) -> bool:
    held = worker.loop is not None and worker.loop.holds
    return not held and any(peer.loop and peer.loop.holds for peer in workers)


def _failed_join(
    turn: Turn, job: JobRecord, elastic: Elastic, worker: WorkerRecord, cause: Diagnosis | None
) -> None:
    tries = elastic.failed_joins[worker.node] = elastic.failed_joins.get(worker.node, 0) + 1
    why = cause.summary if cause else "Its script ended before it reached the loop."
    then = "goes on without that node" if tries >= JOIN_TRIES else "goes on, and tries again"
    message = f"A new rank could not join, and job {job.id} {then}. {why}"
    turn.note("join_failed", message, worker.node, job.id)
    drop(elastic, worker)


def _unexplained_break(turn: Turn, job: JobRecord, elastic: Elastic) -> None:
    workers = job.active_workers()
    loops = [w.loop for w in workers if w.loop and w.loop.attempt not in elastic.broken]
    break_attempts(elastic, (loop.attempt for loop in loops if loop.phase == "stopping"))
    failed = [loop for loop in loops if loop.phase == "broken" and loop.attempt == job.attempt]
    # A rank that has left the loop by an exception is about to say which.
    if not failed or job.attempt in elastic.broken or any(w.phase == "outside" for w in workers):
        elastic.broken_since = None
        return
    elastic.broken_since = elastic.broken_since or turn.now
    # A member that has not noticed the break may be on a node that is about to be found dead.
    everyone = len(failed) == failed[0].world_size
    patience = UNEXPLAINED_SECONDS if everyone else attempts.ECHO_SECONDS
    if not turn.passed(elastic.broken_since + patience):
        return
    diagnosis = of_failed_collective(failed[0].error)
    if attempts.may_restart(turn, job, diagnosis, transient=True):
        attempts.charge(turn, job, diagnosis)
        break_attempts(elastic, [job.attempt])
    else:
        attempts.fail(turn, job, diagnosis)
