"""What follows from a loop's checkpoints: from those that fail, and those that the session keeps.

A loop that names no folder has its checkpoint in the session's own folder. That one is removed
when the job ends, unless the job was cut short with work that is worth going on from.
"""

from dataclasses import replace

from clustersession.model.snapshot import Diagnosis
from clustersession.model.status import LoopStatus
from clustersession.scheduler.files_state import BackUpCheckpoint
from clustersession.scheduler.policy import policy_of
from clustersession.scheduler.state import Elastic, JobRecord, State, WorkerRecord
from clustersession.scheduler.turn import AnnounceCheckpoints, RemoveCheckpoints, Turn

WORTH_KEEPING_SECONDS = 600.0  # of a job that fails
_FAILED = "checkpoint_failed"
_ADVICE = "Free some space there, or give the loop another folder with checkpoint=."


def observe(
    turn: Turn, job: JobRecord, worker: WorkerRecord, now: LoopStatus, before: LoopStatus | None
) -> None:
    assert job.elastic is not None
    elastic, old_error = job.elastic, before.save_error if before else ""
    if now.save_error:
        failure = Diagnosis(_FAILED, now.rank, worker.node, now.save_error, advice=_ADVICE)
        elastic.write_failed = True
        if now.save_was_final and (not now.kept_in or elastic.keeps):
            elastic.unsaved[now.checkpoints] = failure
        if now.save_error != old_error:
            job.warning = now.save_error
            job.diagnosis = job.diagnosis if job.outcome else failure
            turn.note(_FAILED, now.save_error, worker.node, job.id)
    elif old_error or now.saved != (before and before.saved):
        if before and before.checkpoints == now.checkpoints:
            elastic.unsaved.pop(now.checkpoints, None)
        if job.diagnosis and job.diagnosis.kind == _FAILED:
            job.warning = "" if job.warning == job.diagnosis.summary else job.warning
            job.diagnosis = None


def must_resume(job: JobRecord, elastic: Elastic) -> bool:
    """Until the session's first checkpoint is due, the script's own start stands in for it.

    That is not so for a cell, whose model may have come from earlier cells.
    """
    is_early = bool(elastic.kept_in) and not elastic.written and not elastic.write_failed
    return elastic.trained and not (is_early and policy_of(job.spec.runtime).owns_processes)


def is_held_back(state: State, job: JobRecord, worker: WorkerRecord) -> bool:
    """Whether it must stay, since the state is nowhere else and cannot be saved."""
    if job.outcome or not worker.holds or worker.stop_within is not None:
        return False
    backup = state.files.transfer(BackUpCheckpoint, worker.node, job.id, job.spec.program.folder)
    cannot_save = (worker.loop and worker.loop.save_error) or (backup and backup.cause == "file")
    return bool(cannot_save) and not is_held_by_a_staying_node(state, job)


def is_held_by_a_staying_node(state: State, job: JobRecord) -> bool:
    return any(w.holds and state.nodes[w.node].usable for w in job.active_workers())


def keep_for_later(state: State) -> None:
    """A limit is about to end the jobs, which nobody has asked for."""
    for job in (job for job in state.running_jobs if not job.outcome):
        job.ended_by_limit = True
        if job.elastic:
            job.elastic.keeps = True


def decide_on_keeping(job: JobRecord, elastic: Elastic) -> None:
    elastic.keeps |= _is_cut_short(job, elastic.since)


def _is_cut_short(job: JobRecord, began: float) -> bool:
    is_long = job.attempt_since - began >= WORTH_KEEPING_SECONDS
    out_of_time = job.diagnosis is not None and job.diagnosis.kind == "time_limit"
    return job.ended_by_limit or (job.outcome == "failed" and (is_long or out_of_time))


def how_to_go_on(folder: str, steps: int) -> str:
    return (
        f"To go on from its checkpoint of {steps} steps, run it again with "
        f"Loop(..., checkpoint={folder!r}, resume='always')."
    )


def finish_fixed_size(turn: Turn, job: JobRecord) -> None:
    """The scheduler never hears of such a job's loop, so the controller looks for its files."""
    keeps = _is_cut_short(job, job.began)
    turn.effects.append(AnnounceCheckpoints(job.id) if keeps else RemoveCheckpoints(job.id))


def finish(turn: Turn, job: JobRecord, elastic: Elastic) -> None:
    """The script has had its ending, so failing the job now loses nothing that it saves itself."""
    if failure := next(iter(elastic.unsaved.values()), None):
        if job.outcome == "failed" and job.diagnosis:
            summary = f"{job.diagnosis.summary} {failure.summary}"
            failure = replace(job.diagnosis, summary=summary)
        job.outcome, job.diagnosis = "failed", failure
    if elastic.kept_in and elastic.keeps and elastic.saved is not None:
        advice = how_to_go_on(elastic.kept_in, elastic.saved)
        turn.note("checkpoint_kept", f"Job {job.id} was cut short. {advice}", job=job.id)
        if job.diagnosis:
            job.diagnosis = replace(job.diagnosis, advice=f"{advice} {job.diagnosis.advice}")
    elif not elastic.keeps:
        turn.effects.append(RemoveCheckpoints(job.id))
        if elastic.kept_in:
            elastic.saved = elastic.saved_at = None
