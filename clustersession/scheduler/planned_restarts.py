"""An ordinary job starts again when its nodes change. A user who asks for that is told what it
will cost, and ranks that are saving finish first.
"""

from dataclasses import replace

from clustersession.model.words import counted
from clustersession.scheduler import attempts
from clustersession.scheduler.state import JobRecord, WorkerRecord
from clustersession.scheduler.turn import Turn

SAVE_SECONDS = 600.0
_QUIET_SECONDS = 1.0


def announce(turn: Turn, job: JobRecord, workers: list[WorkerRecord]) -> None:
    """Say what a `scale` or a `restart` will cost the job, if it touches the job."""
    state = turn.state
    before = sum(worker.place.kind != "helper" for worker in workers)
    after = attempts.wanted_ranks(state, job) or before
    if after == before and all(state.nodes[worker.node].usable for worker in workers):
        return
    now_at = "" if job.step is None else f" from step {job.step}"
    warning = (
        f"Job {job.id} ({job.spec.name}) is not an elastic loop, so this restarts its ranks. "
        f"It goes back{now_at} to its start, unless it loads a checkpoint of its own."
    )
    if after != before:
        warning += (
            f" It will have {counted(after, 'rank')} in place of {before}, which changes its "
            "global batch unless the script allows for that."
        )
    turn.warning = f"{turn.warning} {warning}".strip()
    turn.note("restart_planned", warning, job=job.id)


def saves_are_finished(turn: Turn, job: JobRecord, workers: list[WorkerRecord]) -> bool:
    """All ranks stay until all have finished, since a save may need every one of them."""
    state = turn.state
    nodes = [state.nodes[name] for name in {worker.node for worker in workers}]
    if any(node.expired for node in nodes):  # it has only its grace left
        return True
    if job.awaits_saves_since is None:
        job.awaits_saves_since = turn.now
    asked = (w for w in workers if w.alive and w.status.pid and not state.nodes[w.node].silent)
    busy = [worker for worker in asked if worker.status.saving is not False]
    if not busy:
        return True
    if turn.passed(job.awaits_saves_since + SAVE_SECONDS):
        message = f"Job {job.id} is still saving after {SAVE_SECONDS:.0f} s, and is stopped."
        turn.note("save_cut_short", message, busy[0].node, job.id)
        return True
    for node in nodes:
        if node.drain:
            node.drain = replace(node.drain, since=turn.now)  # its ranks have not been told yet
            if turn.passed(job.awaits_saves_since + _QUIET_SECONDS):
                node.detail = f"job {job.id} is finishing a save"
    return False
