"""Events change what is known."""

from dataclasses import replace

from clustersession.model.records import Progress
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.status import LoopStatus, NodeStatus, WorkerStatus
from clustersession.scheduler import (
    alarms,
    attempts,
    checkpoints,
    debugging,
    expiry,
    explanations,
    files_outcomes,
    files_release,
    jobs,
    nodes,
    spending,
)
from clustersession.scheduler.events import (
    Adopted,
    Alarmed,
    Allocated,
    Calmed,
    Charged,
    Event,
    Fenced,
    FileMissed,
    Heard,
    Inspected,
    Late,
    Lost,
    NodeEvent,
    Noted,
    Noticed,
    Observed,
    Recalled,
    Released,
    Suspended,
    Tick,
)
from clustersession.scheduler.files_state import FileEvent
from clustersession.scheduler.policy import policy_of
from clustersession.scheduler.state import Elastic, JobRecord, Node, WorkerRecord
from clustersession.scheduler.turn import Allocate, Boot, Turn


def observe(turn: Turn, event: Event) -> None:
    match event:
        case Adopted():
            _adopt(turn)
        case Progress():
            _progress(turn, event)
        case Noted():
            _noted(turn, event)
        case Released(name) if name in turn.state.nodes:
            _released(turn, turn.state.nodes.pop(name), event)
        case Fenced():
            _fenced(turn, event)
        case Charged(dollars):
            turn.state.spent += dollars
        case RuntimeData():
            policy_of(event.runtime).observe(turn, event)
        case Calmed() | Alarmed() | Inspected() | FileMissed():
            alarms.observe(turn, event)
        case _ if isinstance(event, FileEvent):
            files_outcomes.observe(turn, event)
        case _ if not isinstance(event, Tick):
            node = turn.state.nodes.get(event.node)
            if node and node.phase != "releasing":
                _about_node(turn, node, event)


def _fenced(turn: Turn, event: Fenced) -> None:
    if (stray := turn.state.strays.pop(event.node, None)) and event.answers:
        message = f"{stray.host} answers again, and nothing of {event.node} runs there any more."
        turn.note("node_fenced", message, event.node)


def _released(turn: Turn, node: Node, event: Released) -> None:
    problem = event.problem
    if event.stray and node.allocation:
        turn.state.strays[node.name] = node.allocation
    spending.settle(turn, node)
    files_release.forget(turn.state, node.name)
    message = f"{node.name} is released{f', but {problem}' if problem else ''}."
    turn.note("release_failed" if problem else "node_released", message, node.name)
    if problem and turn.state.stopping and node.allocation and node.allocation.disposable:
        turn.state.problem = message  # it may still cost money, which `down` must say


def _about_node(turn: Turn, node: Node, event: NodeEvent) -> None:
    match event:
        case Allocated(allocation=allocation) if node.phase == "requested":
            node.allocation, node.since_paid = allocation, turn.now
            nodes.boot(turn, node)
        case Noticed(detail=detail, term=term):
            node.detail, node.term = detail, term or node.term
        case Recalled(ends_at=ends_at, reason=reason) if not node.expired:
            expiry.recall(turn, node, ends_at, reason)
        case Recalled(ends_at=ends_at) if node.term:  # the real end, in place of a guess
            node.term = replace(node.term, ends_at=ends_at)
        case Suspended(suspended=suspended):
            nodes.suspend(turn, node, suspended)
        case Lost(boot=None | node.boot):
            nodes.lose(turn, node, event.reason, event.hopeless)
        case Heard(boot=node.boot, silent=silent) if node.facts and silent != node.silent:
            node.silent = silent
            if silent:
                turn.note("node_silent", f"{node.name} does not answer.", node.name)
            else:
                turn.note("node_heard", f"{node.name} answers again.", node.name)
        case Late(boot=node.boot, late=late):
            node.late = late
        case Observed(boot=node.boot, status=status):
            _node_status(turn, node, status)


def _node_status(turn: Turn, node: Node, status: NodeStatus) -> None:
    if status.problem:
        nodes.lose(turn, node, status.problem)
        return
    node.facts, node.ports, node.reach = status.facts, status.ports, status.reach
    node.misses = tuple(peer for peer, found in status.reach.items() if False in found.values())
    node.frozen_peers = status.frozen_peers
    node.warmed, node.interface = status.ready, node.interface or status.facts.interfaces[0]
    node.used_ports = tuple(port for port in node.used_ports if port in status.ports)
    job = turn.state.job_on(node.name) if status.has_notice else None
    at_work = [
        w
        for w in (job.active_workers() if job else ())
        if w.node == node.name and w.status.exit != 0
    ]
    for seen in status.workers:
        worker = turn.state.worker(seen.id)
        if worker and not worker.status.gone:
            _worker_status(turn, worker, seen)
    if status.has_notice:
        expiry.take_notice(turn, node, at_work)


def _worker_status(turn: Turn, worker: WorkerRecord, status: WorkerStatus) -> None:
    was_stopped = worker.status.breakpoint is not None
    before, trained, worker.status = worker.loop, worker.status.training, status
    if worker.failed_at is None and (status.raised is not None or status.exit):
        worker.failed_at = turn.now
    job = turn.state.job_of(worker.id)
    if job and status.caution not in ("", job.caution):
        job.caution = status.caution
        _noted(turn, Noted("warning", status.caution, job=job.id, warning=True))
    if job and status.breakpoint and not was_stopped:
        debugging.note_stop(turn, job, worker)
    if job and status.training != trained:
        explanations.review_training(turn, job, attempts.ranks_of(job))
    if job and status.loop and status.loop != before:
        _loop_status(turn, job, worker, status.loop, before)


def _loop_status(
    turn: Turn, job: JobRecord, worker: WorkerRecord, now: LoopStatus, before: LoopStatus | None
) -> None:
    job.elastic = elastic = job.elastic or Elastic(since=turn.now)
    elastic.trained |= now.holds
    elastic.first_size = elastic.first_size or now.first_size
    elastic.checkpoints, job.total_steps = now.checkpoints, now.total_steps or job.total_steps
    worker.attempts = tuple(attempt for attempt in worker.attempts if attempt >= now.attempt)
    elastic.kept_in = now.kept_in
    checkpoints.observe(turn, job, worker, now, before)
    if now.saved is not None and now.saved != (before and before.saved):
        elastic.written[worker.node] = now.saved
        if not turn.state.spec.remote:
            files_outcomes.note_saved(turn, job, now.saved)
    if now.warning and now.warning != (before and before.warning):
        _noted(turn, Noted("warning", now.warning, job=job.id, warning=True))
    if now.holds and not (before and before.holds):
        elastic.failed_joins.pop(worker.node, None)
        if now.rank == 0:
            elastic.resumed_in = now.attempt  # if only from the script's own start
    if now.resumed is not None and now.rank == 0 and now.resumed != (before and before.resumed):
        elastic.resumed_in = now.attempt
        message = f"Job {job.id} resumed from its checkpoint of {now.resumed} steps."
        turn.note("resumed", message, job=job.id)


def _noted(turn: Turn, noted: Noted) -> None:
    turn.note(noted.kind, noted.message, noted.node, noted.job)
    if noted.warning and (job := turn.state.job(noted.job or 0)):
        job.warning = noted.message


def _progress(turn: Turn, progress: Progress) -> None:
    job = turn.state.job(progress.job)
    if job is None or progress.attempt < job.step_attempt:
        return
    # An elastic job loses steps only with its state; a second Loop merely counts from 0 again.
    afresh = job.elastic is None or job.elastic.resumed_in > job.step_attempt
    if afresh and progress.attempt > job.step_attempt and progress.first_step < (job.step or 0):
        _went_back(turn, job, progress.first_step)
    job.step, job.step_attempt, job.values = progress.step, progress.attempt, progress.values
    if job.disturbance and progress.attempt > job.disturbance.attempt:
        took = max(0.0, progress.first_time - job.disturbance.time)
        message = (
            f"Job {job.id} went on with step {progress.first_step}, "
            f"{took:.2f} s after {job.disturbance.cause}."
        )
        turn.note("recovered", message, job=job.id)
        job.disturbance = None


def _went_back(turn: Turn, job: JobRecord, step: int) -> None:
    advice = (
        "Does the script load its own checkpoint? `resume_args` can tell it to."
        if step <= 1 and not job.elastic
        else "Work since the last checkpoint is done again."
    )
    job.warning = f"Job {job.id}'s steps went backwards, from {job.step} to {step}. {advice}"
    turn.note("steps_backwards", job.warning, job=job.id)


def _adopt(turn: Turn) -> None:
    turn.note("adopted", "The controller had died; a new one has taken over the session.")
    files_outcomes.adopt(turn)
    jobs.judge_ended(turn)
    for node in turn.state.nodes.values():
        node.silent = node.late = False
        node.since, node.reach, node.misses, node.frozen_peers = turn.now, {}, (), ()
        if node.phase == "requested":
            turn.effects.append(Allocate(node.name))
        elif node.phase != "releasing":
            turn.effects.append(Boot(node.name, node.boot))
