"""What an elastic job needs when each of its ranks holds only a shard of the state.

A shard is handed over by all ranks of an attempt together, at its planned end. So its rank may
leave only from an attempt that is at work.
"""

from clustersession.scheduler import attempts
from clustersession.scheduler.state import Elastic, JobRecord, WorkerRecord
from clustersession.scheduler.turn import Turn

RETRY_SECONDS = 30.0  # with the same ranks, since other programs may have freed some memory


def review(turn: Turn, job: JobRecord, elastic: Elastic) -> None:
    workers = job.active_workers()
    shortage = _shortage(job, workers)
    if shortage and elastic.directive.dissolved < job.attempt:
        attempts.direct(elastic, dissolved=job.attempt)
        turn.note("memory_short", f"Job {job.id} waits for another node. {shortage}", job=job.id)
    for worker in workers:
        is_cut_short = worker.loop is not None and worker.loop.attempt in elastic.broken
        if worker.holds_shard and is_cut_short and worker.phase != "left":
            worker.leaving = None


def nodes_yet_to_hand_over(workers: list[WorkerRecord], between_attempts: bool) -> set[str]:
    """They get one more attempt, unless the last has shown that the ranks lack the memory."""
    if not between_attempts or any(worker.loop and worker.loop.shortage for worker in workers):
        return set()
    return {worker.node for worker in workers if worker.holds_shard}


def wait_for_memory(turn: Turn, job: JobRecord, members: list[WorkerRecord]) -> str:
    """Why another attempt with these ranks would be of no use yet, if it would not."""
    shortage = _shortage(job, members)
    has_newcomer = any(not worker.seat or worker.seat.attempt != job.attempt for worker in members)
    if not shortage or has_newcomer or turn.passed(job.attempt_since + RETRY_SECONDS):
        return ""
    return f"It waits for another node. {shortage}"


def is_unprotected(job: JobRecord) -> bool:
    """Whether the loss of one more node could lose a shard, with no checkpoint to go back to."""
    if job.elastic is None or job.elastic.saved is not None:
        return False
    return any(
        w.holds_shard and w.phase not in ("training", "paused") for w in job.active_workers()
    )


def _shortage(job: JobRecord, workers: list[WorkerRecord]) -> str:
    loops = (worker.loop for worker in workers if worker.loop)
    return next(
        (loop.shortage for loop in loops if loop.attempt == job.attempt and loop.shortage), ""
    )
