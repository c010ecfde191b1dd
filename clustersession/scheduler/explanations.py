"""Adds what the scheduler knows to a job's diagnosis: what its ranks lack, and what has changed."""

from collections.abc import Sequence
from dataclasses import replace

from clustersession.diagnosis import launch, training
from clustersession.diagnosis.outcomes import RankOutcome
from clustersession.model.evidence import AttemptSetup, Software
from clustersession.model.snapshot import Diagnosis
from clustersession.scheduler.state import JobRecord, State, WorkerRecord
from clustersession.scheduler.turn import Turn

_MOST_HOSTS = 64  # more would swell the state


def begin_attempt(state: State, job: JobRecord, workers: Sequence[WorkerRecord]) -> None:
    """An attempt has worked if it has reported steps."""
    if job.setup and job.step_attempt == job.setup.attempt:
        job.worked = job.setup
    allocations = (state.nodes[worker.node].allocation for worker in workers)
    hosts = sorted({allocation.host for allocation in allocations if allocation})
    ranks = sum(worker.place.kind != "helper" for worker in workers)
    job.setup = AttemptSetup(job.attempt, ranks, tuple(hosts) if len(hosts) <= _MOST_HOSTS else ())


def succeed(job: JobRecord, workers: Sequence[WorkerRecord]) -> None:
    facts = next((worker.status.facts for worker in workers if worker.status.facts), None)
    job.worked = job.setup and replace(job.setup, software=facts.software if facts else Software())


def explained(
    state: State, job: JobRecord, diagnosis: Diagnosis, ranks: Sequence[RankOutcome]
) -> Diagnosis:
    """Of a failure. `ranks` are the job's."""
    origin = next((r for r in ranks if (r.rank, r.node) == (diagnosis.rank, diagnosis.node)), None)
    worker = job.workers.get(origin.status.id) if origin else None
    if worker and worker.missing and diagnosis.kind != "hang":
        diagnosis = launch.with_missing_file(diagnosis, worker.missing)
    if diverged := training.not_finite(ranks):
        diagnosis = replace(diagnosis, summary=f"{diagnosis.summary} {diverged.summary}")
    changes = _changes(state, job, origin.facts.software if origin else Software())
    return replace(diagnosis, evidence=f"{changes}\n{diagnosis.evidence}".strip("\n"))


def review_training(turn: Turn, job: JobRecord, ranks: Sequence[RankOutcome]) -> None:
    """A rank has said more about its training."""
    before = job.diagnosis
    found = training.not_finite(ranks) or (None if job.elastic else training.separate_copies(ranks))
    if job.outcome or found == before:
        return
    if found is None:
        if before and before.kind == "separate_copies":  # they have formed their group by now
            job.diagnosis, job.warning = None, ""
        return
    job.diagnosis, job.warning = found, found.summary
    if found.rank is not None or before is None or (before.kind, before.rank) != (found.kind, None):
        turn.note(found.kind, found.summary, found.node, job.id)


def _changes(state: State, job: JobRecord, software: Software) -> str:
    if job.setup is None:
        return ""
    now = (job.spec, replace(job.setup, software=software))
    if job.worked:
        return launch.changes_in_words((job.spec, job.worked), now, f"attempt {job.worked.attempt}")
    for earlier in reversed(state.jobs):
        is_same = earlier.spec.program.target == job.spec.program.target
        if is_same and earlier.outcome == "succeeded" and earlier.worked:
            return launch.changes_in_words((earlier.spec, earlier.worked), now, f"job {earlier.id}")
    return ""
