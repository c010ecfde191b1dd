"""The state, as users see it."""

from clustersession.machine import regrouping
from clustersession.machine.state import Job, Node, State, Worker
from clustersession.model.snapshot import (
    JobState,
    JobView,
    NodeState,
    NodeView,
    RankView,
    SessionState,
    Snapshot,
)


def snapshot_of(state: State) -> Snapshot:
    current = state.current_job
    ranks = [
        _rank_view(current, worker, worker.status.pid)
        for worker in state.crew()
        if current and worker.seat and worker.alive and worker.status.pid
    ]
    return Snapshot(
        name=state.spec.name,
        provider=state.spec.provider,
        state=_session_state(state),
        wanted=state.wanted,
        nodes=tuple(map(_node_view, state.nodes.values())),
        ranks=tuple(sorted(ranks, key=lambda rank: rank.rank)),
        jobs=tuple(_job_view(state, job, current) for job in state.jobs),
        problem=state.problem,
    )


def _session_state(state: State) -> SessionState:
    if state.stopping:
        return "stopped" if state.stopped else "stopping"
    ready = [node.usable and node.silence is None for node in state.nodes.values()]
    if len(ready) == state.wanted and all(ready):
        return "ready"
    return "changing" if state.started else "starting"


def _node_view(node: Node) -> NodeView:
    state: NodeState = "unreachable" if node.silence else "draining" if node.drain else node.phase
    place = node.facts or node.allocation
    host, address = (place.host, place.address) if place else (None, None)
    cpus, gpus, pid = (f.cpus, f.gpus, f.pid) if (f := node.facts) else (None, None, None)
    return NodeView(node.name, state, host, address, cpus, gpus, pid, restarts=node.boot - 1)


def _rank_view(job: Job, worker: Worker, pid: int) -> RankView:
    seat = worker.seat or worker.place.seat
    states = {
        "starting": "running",
        "training": "running",
        "outside": "running",
        "paused": "paused",
    }
    state = states.get(worker.phase, "regrouping")
    return RankView(job.id, seat.attempt, seat.rank, worker.node, pid, state, worker.status.warm)


def _job_view(state: State, job: Job, current: Job | None) -> JobView:
    queued = current is not None and current.id < job.id and not job.done
    elastic = job.elastic
    return JobView(
        id=job.id,
        name=job.spec.name,
        state=_job_state(state, job),
        attempt=job.attempt,
        reason=f"Job {current.id} runs first." if current and queued else job.waiting,
        warning=job.warning,
        step=job.step,
        elastic=elastic is not None,
        pause_wanted=elastic is not None and elastic.directive.paused,
        checkpoint_step=elastic.saved if elastic else None,
        diagnosis=job.diagnosis,
        results=job.results,
        edit=elastic.edits_done if elastic else 0,
    )


def _job_state(state: State, job: Job) -> JobState:
    if job.done and job.outcome:
        return job.outcome
    if job.attempt == 0:
        return "pending"
    if job.outcome:
        return "running"  # until its last process is gone
    if job.waiting:
        return "waiting"
    members = regrouping.seated(state, job)
    if job.elastic is None:
        started = bool(members) and all(worker.status.pid for worker in members)
        return "running" if started or (job.attempt == 1 and members) else "recovering"
    if job.attempt <= job.elastic.directive.dissolved:
        return "recovering"
    phases = {worker.phase for worker in members}
    if phases == {"paused"} and regrouping.is_settled(state, job):
        return "paused"
    at_work = regrouping.is_settled(state, job) or "outside" in phases or job.attempt == 1
    return "running" if at_work else "recovering"
