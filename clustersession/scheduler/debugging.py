"""Ranks that are stopped in the debugger, and requests for a profile."""

from collections.abc import Iterator

from clustersession.model.commands import AnswerPrompt, TakeProfile
from clustersession.model.debugging import ProfileOrder, PromptAnswer, profile_blob
from clustersession.model.errors import BadInput
from clustersession.model.snapshot import StoppedRank
from clustersession.model.words import ranks_in_words
from clustersession.scheduler.policy import policy_of
from clustersession.scheduler.state import JobRecord, WorkerRecord
from clustersession.scheduler.turn import Turn

_PROFILES_KEPT = 4  # in a worker's orders, for requests that come at the same time


def stopped_ranks(job: JobRecord) -> list[StoppedRank]:
    return sorted(_stopped_ranks(job), key=lambda stop: stop.rank)


def _stopped_ranks(job: JobRecord) -> Iterator[StoppedRank]:
    for worker in job.active_workers():
        if (stop := worker.status.breakpoint) and worker.alive and not job.outcome:
            yield StoppedRank(rank=_rank_of(worker), node=worker.node, **vars(stop))


def in_words(stops: list[StoppedRank]) -> str:
    first, ranks = stops[0], [stop.rank for stop in stops]
    who = f"{ranks_in_words(ranks).capitalize()} {'is' if len(stops) == 1 else 'are'} stopped"
    where = "" if len({stop.place for stop in stops}) == 1 else f", rank {first.rank}"
    return f"{who}{where} at {first.place}."


def note_stop(turn: Turn, job: JobRecord, worker: WorkerRecord) -> None:
    """Once, though every rank may follow."""
    if len(stops := stopped_ranks(job)) == 1:
        message = f"Job {job.id} is at a breakpoint. {in_words(stops)} `debug` opens a prompt."
        turn.note("breakpoint", message, worker.node)


def answer(turn: Turn, job: JobRecord, command: AnswerPrompt) -> None:
    for worker in job.active_workers():
        stop, last = worker.status.breakpoint, worker.answer
        is_answered = last is not None and last.number == command.number
        if stop and stop.prompt and stop.number == command.number and not is_answered:
            worker.answer = PromptAnswer(command.number, command.line)
            turn.state.idle_since = None
            return
    raise BadInput("That prompt is gone: it was answered elsewhere, or its rank has ended.")


def continue_all(turn: Turn, job: JobRecord) -> bool:
    """Whether any rank is stopped."""
    for worker in job.active_workers():
        stop = worker.status.breakpoint
        if stop and stop.prompt and not (worker.answer and worker.answer.number == stop.number):
            answer(turn, job, AnswerPrompt(job.id, stop.number, "continue"))
    return bool(stopped_ranks(job))


def take_profile(turn: Turn, job: JobRecord, command: TakeProfile) -> int:
    if job.spec.program.kind == "argv" or not policy_of(job.spec.runtime).can_profile:
        what = "a plain command" if job.spec.program.kind == "argv" else job.spec.runtime
        raise BadInput(f"Job {job.id} runs on {what}, whose processes cannot be profiled.")
    if (job.elastic and job.elastic.directive.paused) or stopped_ranks(job):
        raise BadInput(f"Job {job.id} is paused, so it takes no steps; resume it first.")
    seated = (w for w in job.active_workers() if w.seat and w.alive and w.place.kind != "helper")
    workers = {_rank_of(worker): worker for worker in seated}
    if missing := set(command.ranks) - workers.keys():
        has = f"it has {ranks_in_words(workers)}" if workers else "its ranks are not running"
        raise BadInput(f"Job {job.id} has no {ranks_in_words(missing)}; {has}.")
    job.profiles += 1
    for rank in command.ranks:
        order = ProfileOrder(command.steps, profile_blob(job.id, job.profiles, rank))
        workers[rank].profiles = (*workers[rank].profiles, order)[-_PROFILES_KEPT:]
    message = f"Job {job.id} is profiled on {ranks_in_words(command.ranks)}, which slows it down."
    turn.note("profile", message, job=job.id)
    return job.profiles


def _rank_of(worker: WorkerRecord) -> int:
    return (worker.seat or worker.place.seat).rank
