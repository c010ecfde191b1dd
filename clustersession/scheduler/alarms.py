"""What the controller's watch over a running job has found, and what follows from it."""

from clustersession.model.snapshot import Diagnosis
from clustersession.scheduler import attempts, debugging, elastic_failures
from clustersession.scheduler.events import Alarmed, Calmed, FileMissed, Inspected, WatchEvent
from clustersession.scheduler.policy import policy_of
from clustersession.scheduler.state import JobRecord
from clustersession.scheduler.turn import Turn


def observe(turn: Turn, event: WatchEvent) -> None:
    if (job := turn.state.job(event.job)) is None:
        return
    match event:
        case Calmed(warning=job.warning) if not job.outcome:
            job.warning = ""
        case Inspected(attempt=job.attempt, stacks=stacks):
            by_rank = {stack.rank: stack for stack in stacks}
            for worker in job.active_workers():
                worker.stack = by_rank.get(worker.place.seat.rank)
        case FileMissed(worker=id, file=file) if id in job.workers:
            job.workers[id].missing = file
        case Alarmed(attempt=job.attempt, diagnosis=found, overdue=overdue) if not job.outcome:
            if debugging.stopped_ranks(job):  # it was found just before a rank stopped
                _set_alarm(turn, job, None)
            elif found and overdue:
                _end_hang(turn, job, found)
            else:
                _set_alarm(turn, job, found)


def _set_alarm(turn: Turn, job: JobRecord, found: Diagnosis | None) -> None:
    # Rising memory is told as a warning, which has its own event.
    told = (each if each and each.kind != "memory_rising" else None for each in (job.alarm, found))
    job.alarm = found
    before, found = told
    if found and (before is None or (before.kind, before.rank) != (found.kind, found.rank)):
        turn.note(found.kind, found.summary, found.node, job.id)
    elif before and not found:
        what = "makes progress" if before.kind == "hang" else "has no straggler"
        turn.note("alarm_over", f"Job {job.id} {what} now.", job=job.id)


def _end_hang(turn: Turn, job: JobRecord, hang: Diagnosis) -> None:
    """An elastic job loses only the rank that the others wait for, where that is known."""
    workers, job.alarm = job.active_workers(), None
    if not workers:
        return
    can_go_on = job.elastic or policy_of(job.spec.runtime).owns_processes
    if not can_go_on or not attempts.may_restart(turn, job, hang):
        attempts.fail(turn, job, hang)
        return
    attempts.charge(turn, job, hang)
    if job.elastic is None:
        attempts.stop(workers, job.spec.grace)
        return
    for worker in [w for w in workers if attempts.outcome_of(w).rank == hang.rank] or workers:
        elastic_failures.drop(job.elastic, worker)
