"""A Ray job: a driver that goes on through any change of nodes, short of the head's loss."""

from clustersession.model.snapshot import Diagnosis
from clustersession.scheduler import attempts, ray, restarting
from clustersession.scheduler.state import JobRecord
from clustersession.scheduler.turn import Turn


def advance(turn: Turn, job: JobRecord) -> None:
    state, head = turn.state, turn.state.ray.head
    if state.ray.problem:
        summary, _, evidence = state.ray.problem.partition("\n")
        kind = "version_mismatch" if "the very same" in summary else "cannot_start"
        attempts.fail(turn, job, Diagnosis(kind, None, None, summary, evidence))
    elif crew := state.active_workers():
        if crew[0].status.exit != 0 and (head is None or head.id > crew[0].id):
            attempts.disturb(turn, job, "Ray lost its head")
            attempts.stop(crew, within=0)
        else:
            restarting.review(turn, job, crew)
    if job.outcome is None and not state.ray.wanted:
        ray.want(state)
        turn.wake_at = turn.now
    if job.outcome is None and restarting.is_clear(state):
        job.waiting = ray.obstacle(state, job.spec.size[0] if job.spec.size else state.wanted) or ""
        if head and not job.waiting:
            restarting.begin(turn, job, [state.nodes[head.node]], port=0)
