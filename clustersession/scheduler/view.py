"""The state, as users see it."""

from clustersession.model.snapshot import (
    JobState,
    JobView,
    NodeState,
    NodeView,
    RankView,
    SessionState,
    Snapshot,
)
from clustersession.scheduler import attempts, regrouping, spending
from clustersession.scheduler.state import JobRecord, Node, State, WorkerRecord


def snapshot_of(state: State) -> Snapshot:
    """The controller adds the archived jobs, and what changes too often to be in the state."""
    current = state.current_job
    ranks = [
        _rank_view(current, worker, worker.status.pid)
        for worker in state.active_workers()
        if current
        and worker.seat
        and worker.alive
        and worker.status.pid
        and worker.place.kind != "helper"
    ]
    of_services = (rank for service in state.services.values() for rank in service.ranks(state))
    return Snapshot(
        name=state.spec.name,
        provider=state.spec.provider,
        state=_session_state(state),
        wanted=state.wanted,
        nodes=tuple(map(_node_view, state.nodes.values())),
        ranks=(*sorted(ranks, key=lambda rank: rank.rank), *of_services),
        jobs=tuple(job_view(state, job, current) for job in state.jobs),
        problem=state.problem,
        wanted_ranks=attempts.wanted_ranks(state, current),
        cost=spending.cost_of(state),
        idle_stop_at=_idle_stop_at(state),
        left_behind=tuple(state.files.left_behind.values()),
    )


def _idle_stop_at(state: State) -> float | None:
    since, limit = state.idle_since, state.spec.idle_timeout
    warned = state.idle_warned and not state.stopping
    return since + limit if warned and since is not None and limit else None


def _session_state(state: State) -> SessionState:
    if state.stopping:
        return "stopped" if state.stopped else "stopping"
    nodes = state.nodes.values()
    ready = sum(node.usable and not node.silent for node in nodes)
    renewing = any(node.retiring for node in nodes)
    if ready == state.wanted and (ready == len(nodes) or renewing):
        return "ready"
    return "changing" if state.started else "starting"


def _reported_total(job: JobRecord) -> int | None:
    total = job.values.get("total_steps", 0)
    return int(total) if 0 < total < 2**53 else None


def _node_view(node: Node) -> NodeView:
    state: NodeState = "draining" if node.drain else node.phase
    if node.silent and state != "releasing":
        state = "unreachable"
    facts = node.facts
    return NodeView(
        node.name,
        state,
        host=node.allocation.host if node.allocation else None,
        address=node.address or None,
        cpus=facts.cpus if facts else None,
        gpus=facts.gpus if facts else None,
        pid=facts.pid if facts else None,
        restarts=node.boot - 1,
        detail=node.detail,
        ends_at=node.term.ends_at if node.term else None,
        hourly_price=node.allocation.hourly_price if node.allocation else None,
    )


def _rank_view(job: JobRecord, worker: WorkerRecord, pid: int) -> RankView:
    seat = worker.seat or worker.place.seat
    states = {
        "starting": "running",
        "training": "running",
        "outside": "running",
        "paused": "paused",
    }
    state = states.get(worker.phase, "regrouping")
    warm, role = worker.status.warm, worker.place.role
    return RankView(job.id, seat.attempt, seat.rank, worker.node, pid, state, warm, role=role)


def job_view(state: State, job: JobRecord, current: JobRecord | None) -> JobView:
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
        checkpoint_time=elastic.saved_at if elastic else None,
        total_steps=job.total_steps or _reported_total(job),
        disturbed_by=job.disturbance.cause if job.disturbance else "",
        values=job.values,
        alarm=job.alarm,
    )


def _job_state(state: State, job: JobRecord) -> JobState:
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
