"""Takes each job from the queue to its end, and then out of the state."""

from clustersession.scheduler import (
    attempts,
    checkpoints,
    elastic_failures,
    files,
    queueing,
    regrouping,
)
from clustersession.scheduler.policy import policy_of
from clustersession.scheduler.state import JobRecord
from clustersession.scheduler.turn import Archive, Turn
from clustersession.scheduler.view import job_view

# Records such as a last step can arrive after a job has finished, so the newest few stay.
FINISHED_JOBS_KEPT = 8


def reconcile(turn: Turn) -> None:
    _advance(turn)
    _archive(turn)


def judge_ended(turn: Turn) -> None:
    """A job that ended while there was no controller is judged before its nodes' fate is."""
    for job in turn.state.running_jobs:
        ranks = [worker for worker in job.active_workers() if worker.place.kind == "rank"]
        if ranks and all(worker.status.exit is not None for worker in ranks):
            _advance_job(turn, job)


def _advance_job(turn: Turn, job: JobRecord) -> None:
    if job.outcome is None and elastic_failures.must_start_over(job):
        attempts.stop(job.active_workers(), within=0)
        job.elastic = None
    if job.outcome is None and job.elastic:
        regrouping.advance(turn, job, job.elastic)
    elif job.outcome is None:
        policy_of(job.spec.runtime).advance(turn, job)


def _advance(turn: Turn) -> None:
    state = turn.state
    for job in state.queued_jobs:
        if job.outcome:
            _finish(turn, job)
    newest = 0  # each job advances once, and one that ends can let later ones in
    while True:
        for job in state.running_jobs:
            _forget_stopped(job)
        queueing.share_out(state, turn.is_scaling)
        due = [job for job in state.running_jobs if job.id > newest]
        for job in due:
            newest = job.id
            _advance_job(turn, job)
            if job.outcome:
                _end(turn, job)
        if not any(job.done for job in due):
            return


def _end(turn: Turn, job: JobRecord) -> None:
    _wind_down(turn, job)
    _forget_stopped(job)
    let_go = all(each.has_finished_with(turn.state, job) for each in turn.state.services.values())
    if not job.workers and let_go and files.is_collected(turn, job):
        _finish(turn, job)
        turn.wake_at = turn.now  # the idle limit starts here, and other jobs may take its nodes


def _archive(turn: Turn) -> None:
    """Move finished jobs out of the state, which is stored whole at each decision."""
    state = turn.state
    finished = sorted((job for job in state.jobs if job.done), key=lambda job: job.ended or 0)
    if old := {job.id: job for job in finished[:-FINISHED_JOBS_KEPT]}:
        turn.effects += (Archive(job_view(state, job)) for job in old.values())
        state.jobs = [job for job in state.jobs if job.id not in old]
        state.jobs_archived += len(old)


def _wind_down(turn: Turn, job: JobRecord) -> None:
    out_of_time = job.diagnosis is not None and job.diagnosis.kind == "time_limit"
    # A model whose process lives on must be left at a step boundary, even with nothing to save.
    lives_on = not policy_of(job.spec.runtime).owns_processes
    elastic, save = job.elastic, False
    if elastic:
        checkpoints.decide_on_keeping(job, elastic)
        save = elastic.keeps or not elastic.kept_in
    if (job.outcome == "cancelled" or out_of_time) and elastic and (save or lives_on):
        regrouping.save_and_leave(turn, job, elastic, save)
    else:
        attempts.stop(job.active_workers(), job.spec.grace)


def _forget_stopped(job: JobRecord) -> None:
    for worker in list(job.workers.values()):
        if worker.stop_within is not None and worker.status.gone:
            del job.workers[worker.id]


def _finish(turn: Turn, job: JobRecord) -> None:
    job.done, job.ended, job.share, job.nodes = True, turn.now, 0, []
    if job.elastic:
        checkpoints.finish(turn, job, job.elastic)
    elif policy_of(job.spec.runtime).has_fixed_size_loops:
        checkpoints.finish_fixed_size(turn, job)
    if job.outcome == "failed" and job.diagnosis:
        message = f"Job {job.id} failed. {job.diagnosis.summary}"
        turn.note("job_failed", message, job.diagnosis.node, job.id)
    else:
        verb = "succeeded" if job.outcome == "succeeded" else "was cancelled"
        turn.note(f"job_{job.outcome}", f"Job {job.id} {verb}.", job=job.id)
