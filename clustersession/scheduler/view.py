"""The state, as users see it."""

from dataclasses import replace

from clustersession.model.snapshot import (
    JobState,
    JobView,
    NodeState,
    NodeView,
    RankView,
    SessionState,
    Snapshot,
)
from clustersession.scheduler import attempts, debugging, queueing, regrouping, spending
from clustersession.scheduler.state import JobRecord, Node, State, WorkerRecord


def snapshot_of(state: State) -> Snapshot:
    """The controller adds the archived jobs, and what changes too often to be in the state."""
    ranks = [
        _rank_view(job, worker, worker.status.pid)
        for job in state.running_jobs
        for worker in job.active_workers()
        if worker.seat and worker.alive and worker.status.pid and worker.place.kind != "helper"
    ]
    users = {name: job.id for job in state.running_jobs for name in job.held_nodes()}
    queued = {
        job.id: replace(job_view(state, job), reason=reason, queue_position=position)
        for position, (job, reason) in enumerate(queueing.queue_with_reasons(state), start=1)
    }
    jobs = tuple(queued.get(job.id) or job_view(state, job) for job in state.jobs)
    of_services = (rank for service in state.services.values() for rank in service.ranks(state))
    return Snapshot(
        name=state.spec.name,
        provider=state.spec.provider,
        state=_session_state(state),
        wanted=state.wanted,
        nodes=tuple(node_view(node, users.get(node.name)) for node in state.nodes.values()),
        ranks=(*sorted(ranks, key=lambda rank: (rank.job, rank.rank)), *of_services),
        jobs=jobs,
        problem=state.problem,
        wanted_ranks=_wanted_ranks(state, jobs),
        cost=spending.cost_of(state),
        idle_stop_at=_idle_stop_at(state),
        left_behind=tuple(state.files.left_behind.values()),
    )


def _wanted_ranks(state: State, jobs: tuple[JobView, ...]) -> int | None:
    if not state.running_jobs:
        return attempts.wanted_ranks(state, None)
    known = [job.wanted_ranks for job in jobs if job.wanted_ranks is not None]
    return sum(known) if known else None


def _idle_stop_at(state: State) -> float | None:
    since, limit = state.idle_since, state.spec.idle_timeout
    warned = state.idle_warned and not state.stopping
    return since + limit if warned and since is not None and limit else None


def _session_state(state: State) -> SessionState:
    if state.stopping:
        return "stopped" if state.stopped else "stopping"
    nodes = [node for node in state.nodes.values() if not node.spare]
    if not state.started and state.spec.spares:
        return "starting"
    ready = sum(node.usable and not node.silent for node in nodes)
    renewing = any(node.retiring for node in nodes)
    if ready == state.wanted and (ready == len(nodes) or renewing):
        return "ready"
    return "changing" if state.started else "starting"


def _reported_total(job: JobRecord) -> int | None:
    total = job.values.get("total_steps", 0)
    return int(total) if 0 < total < 2**53 else None


def node_view(node: Node, job: int | None) -> NodeView:
    state: NodeState = "draining" if node.drain else node.phase
    if node.spare and state == "ready":
        state = "spare"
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
        job=None if node.spare else job,
    )


def _rank_view(job: JobRecord, worker: WorkerRecord, pid: int) -> RankView:
    seat = worker.seat or worker.place.seat
    states = {
        "starting": "running",
        "training": "running",
        "outside": "running",
        "paused": "paused",
    }
    state = "breakpoint" if worker.status.breakpoint else states.get(worker.phase, "regrouping")
    warm, role = worker.status.warm, worker.place.role
    return RankView(job.id, seat.attempt, seat.rank, worker.node, pid, state, warm, role=role)


def job_view(state: State, job: JobRecord) -> JobView:
    elastic, stops = job.elastic, debugging.stopped_ranks(job)
    at_breakpoint = f"{debugging.in_words(stops)} `debug` opens a prompt." if stops else ""
    return JobView(
        id=job.id,
        name=job.spec.name,
        state="paused" if stops else _job_state(job),
        attempt=job.attempt,
        reason=at_breakpoint or job.waiting,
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
        args=job.spec.args_text,
        nodes=tuple(job.nodes),
        wanted_ranks=attempts.wanted_ranks(state, job) if job.admitted and not job.done else None,
        began=job.began if job.attempt else None,
        ended=job.ended,
        breakpoints=tuple(stops),
    )


def _job_state(job: JobRecord) -> JobState:
    if job.done and job.outcome:
        return job.outcome
    if job.attempt == 0:
        return "pending"
    if job.outcome:
        return "running"  # until its last process is gone
    if job.waiting:
        return "waiting"
    members = regrouping.seated(job)
    if job.elastic is None:
        started = bool(members) and all(worker.status.pid for worker in members)
        return "running" if started or (job.attempt == 1 and members) else "recovering"
    if job.attempt <= job.elastic.directive.dissolved:
        return "recovering"
    phases = {worker.phase for worker in members}
    if phases == {"paused"} and regrouping.is_settled(job):
        return "paused"
    at_work = regrouping.is_settled(job) or "outside" in phases or job.attempt == 1
    return "running" if at_work else "recovering"
