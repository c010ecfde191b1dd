"""What both kinds of job share: placing workers, stopping them, and counting restarts."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from clustersession.diagnosis.outcomes import RankOutcome
from clustersession.model.orders import NO_RANK, Placement, Seat
from clustersession.model.records import result_blob
from clustersession.model.snapshot import Diagnosis
from clustersession.model.status import Facts, WorkerStatus
from clustersession.model.words import counted
from clustersession.scheduler import explanations, hosts
from clustersession.scheduler.policy import ProcessSpec, policy_of
from clustersession.scheduler.state import (
    Disturbance,
    Elastic,
    JobRecord,
    Node,
    Outcome,
    State,
    WorkerRecord,
)
from clustersession.scheduler.turn import RecordNodes, Turn

RESTARTS_WITHOUT_PROGRESS = 3
PROGRESS_SECONDS = 600.0  # for a script that reports no steps, lasting this long is progress
SETTLE_SECONDS = 0.5  # a failure may yet turn out to be its node's death
ECHO_SECONDS = 10.0  # the origin can be the last to exit
VERDICT_SECONDS = 1.0  # for ranks that are still there to show a better cause
PLAIN_SECONDS = 2.5  # in place of ECHO_SECONDS, where the others' time-outs point at one rank
_TRANSIENT_KINDS = ("killed", "segfault", "hang", "preempted", "node_lost")
_FATAL_SIGNALS = {"host_oom": (-9, 137), "bus_error": (-7, 135)}  # these restart only as signals


def facts_of(node: Node) -> Facts:
    assert node.facts is not None, f"{node.name} is not ready"
    return node.facts


def candidates(state: State, job: JobRecord, excluded_nodes: Iterable[str] = ()) -> list[Node]:
    """The nodes that the job would use now, those that it already has first."""
    own, excluded = {worker.node for worker in job.workers.values()}, set(excluded_nodes)
    nodes = (state.nodes[name] for name in job.nodes if name not in excluded)
    return sorted((node for node in nodes if node.usable), key=lambda node: node.name not in own)


def expects_other_nodes(state: State, job: JobRecord, leaving: Collection[str]) -> bool:
    """Whether the job has, or will get, a node that can take over from these."""
    taken = {name for other in state.running_jobs if other is not job for name in other.nodes}
    others = (node for node in state.nodes.values() if node.staying and node.name not in leaving)
    return job.share > 0 and any(node.name not in taken for node in others)


def shortage_of(state: State, job: JobRecord, have: int, need: int) -> str:
    others = [other.id for other in state.running_jobs if other is not job and other.share]
    if others and job.share < need <= state.wanted and not state.problem:
        return (
            f"It needs {counted(need, 'node')} and has {have}. It goes on when another job ends, "
            "or the session is scaled up."
        )
    return shortage(state, have, need)


def shortage(state: State, have: int, need: int) -> str:
    if state.wanted < need:
        return f"It needs {counted(need, 'node')}, and the session is scaled to {state.wanted}."
    waiting = f"It needs {counted(need, 'node')} and has {have}."
    if state.problem:
        return f"{waiting} {state.problem} Scale the session to ask for nodes again."
    coming = (n for n in state.nodes.values() if n.detail and not n.usable)
    return next((f"{waiting} {node.name}: {node.detail}." for node in coming), waiting)


def take_port(node: Node) -> int | None:
    port = next((port for port in node.ports if port not in node.used_ports), None)
    if port is not None:
        node.used_ports += (port,)
    return port


def ranks_on(node: Node, job: JobRecord) -> int:
    return job.spec.ranks_per_node or facts_of(node).ranks


def wanted_ranks(state: State, job: JobRecord | None) -> int | None:
    known = [node.facts.ranks for node in state.nodes.values() if node.facts]
    each = (job and job.spec.ranks_per_node) or state.spec.ranks_per_node
    nodes = job.share if job and job.spec.size else state.wanted
    slots = [each] * nodes if each else (known + known[:1] * nodes)[:nodes]
    if not (each or known):
        return None
    return policy_of(job.spec.runtime).wanted_ranks(job.spec, slots) if job else sum(slots)


def processes_on(job: JobRecord, nodes: Sequence[Node]) -> list[ProcessSpec]:
    return policy_of(job.spec.runtime).processes(job.spec, [ranks_on(node, job) for node in nodes])


def nodes_of_other_jobs(state: State, job: JobRecord, own: Sequence[Node]) -> list[Node]:
    """Those that may be at work beside the job, if it is not the session's only one."""
    if all(other is job or other.done for other in state.jobs):
        return []
    names = {node.name for node in own}
    return [node for node in state.nodes.values() if node.usable and node.name not in names]


def placements(
    job: JobRecord, nodes: Sequence[Node], port: int, beside: Sequence[Node] = ()
) -> list[tuple[Node, Placement]]:
    """Every rank's place, if the next attempt ran on these nodes. Those `beside` may share CPUs."""
    parts = processes_on(job, nodes)
    ranks = [part for part in parts if part.kind != "helper"]
    on_node = Counter(part.node for part in ranks)
    in_pool = Counter(facts_of(nodes[part.node]).cpu_pool for part in ranks)
    for facts in map(facts_of, beside):
        in_pool[facts.cpu_pool] += facts.ranks
    seen: Counter[int] = Counter()
    placed: list[tuple[Node, Placement]] = []
    for part in parts:
        facts, is_rank = facts_of(nodes[part.node]), part.kind != "helper"
        rank = len(placed) if is_rank else NO_RANK
        place = Placement(
            Seat(job.attempt + 1, rank, len(ranks), nodes[0].address, port),
            seen[part.node],
            on_node[part.node],
            part.node,
            len(nodes),
            max(1, facts.cpus // max(1, in_pool[facts.cpu_pool])),
            part.role,
            part.kind,
            in_pool[facts.cpu_pool] > facts.cpus,
        )
        if is_rank:
            seen[part.node] += 1
        placed.append((nodes[part.node], place))
    return placed


def new_worker(state: State, node: Node, place: Placement) -> WorkerRecord:
    state.workers_made += 1
    return WorkerRecord(state.workers_made, node.name, place, WorkerStatus(state.workers_made))


def add_worker(state: State, job: JobRecord, node: Node, place: Placement) -> WorkerRecord:
    worker = new_worker(state, node, place)
    worker.config = policy_of(job.spec.runtime).config_for(state, node, place)
    job.workers[worker.id] = worker
    return worker


def begin_attempt(turn: Turn, job: JobRecord, seated: Sequence[tuple[WorkerRecord, Seat]]) -> None:
    job.attempt += 1
    if job.attempt == 1:
        job.began = turn.now
    job.attempt_since, job.waiting, job.alarm = turn.now, "", None
    for worker, seat in seated:
        worker.seat = seat
        worker.attempts += (seat.attempt,)
    explanations.begin_attempt(turn.state, job, [worker for worker, _ in seated])
    nodes = list(dict.fromkeys(worker.node for worker, _ in seated))
    where = ", ".join(nodes) if len(nodes) <= 8 else counted(len(nodes), "node")
    what = policy_of(job.spec.runtime).describe_ranks(seated[0][1].world_size)
    message = f"Job {job.id}, attempt {job.attempt}: {what} on {where}."
    turn.note("attempt", message, job=job.id)
    turn.effects.append(RecordNodes(job.id, tuple(nodes)))


def stop(workers: Iterable[WorkerRecord], within: float) -> None:
    for worker in workers:
        if worker.stop_within is None:
            worker.stop_within = within


def lose_worker(turn: Turn, job: JobRecord, worker: WorkerRecord, cause: str) -> None:
    if worker.stop_within is None and worker.status.exit != 0:
        worker.lost = True
        if worker.attempts:
            disturb(turn, job, cause)
    worker.status = replace(worker.status, gone=True)


def disturb(turn: Turn, job: JobRecord, cause: str) -> None:
    if job.disturbance and job.disturbance.attempt == job.attempt:
        return
    job.disturbance = Disturbance(turn.now, cause, job.attempt)


def direct(elastic: Elastic, **changes: Any) -> None:
    if replace(elastic.directive, **changes) != elastic.directive:
        serial = elastic.directive.serial + 1
        elastic.directive = replace(elastic.directive, serial=serial, **changes)


def outcome_of(worker: WorkerRecord) -> RankOutcome:
    loop = worker.loop
    rank = loop.rank if loop and loop.attempt else worker.place.seat.rank
    return RankOutcome(rank, worker.node, worker.status, worker.place.role, worker.stack)


def outcomes_of(workers: Iterable[WorkerRecord]) -> list[RankOutcome]:
    return [
        outcome_of(w) for w in sorted(workers, key=lambda w: (w.failed_at is None, w.failed_at))
    ]


def may_restart(turn: Turn, job: JobRecord, diagnosis: Diagnosis, transient: bool = False) -> bool:
    if job.spec.max_restarts is not None:
        return job.restarts.total < job.spec.max_restarts
    if not transient and not _is_transient(turn.state, job, diagnosis):
        return False
    return _progressed(turn, job) or job.restarts.without_progress < RESTARTS_WITHOUT_PROGRESS


def charge(turn: Turn, job: JobRecord, diagnosis: Diagnosis) -> None:
    """Count a restart that is the job's own fault."""
    restarts = job.restarts
    if _progressed(turn, job):
        restarts.without_progress = 0
    restarts.best_step = max(restarts.best_step, -1 if job.step is None else job.step)
    restarts.total += 1
    restarts.without_progress += 1
    restarts.last_node, restarts.last_time = diagnosis.node or "", turn.now
    job.diagnosis = diagnosis = _explained(turn, job, diagnosis)
    turn.note("rank_failed", diagnosis.summary, diagnosis.node, job.id)
    hosts.strike(turn, diagnosis)
    roles = {w.place.seat.rank: w.place.role for w in job.workers.values()}
    rank = diagnosis.rank
    who = "a collective" if rank is None else roles.get(rank) or f"rank {rank}"
    disturb(turn, job, f"{who} failed")


def refund(turn: Turn, job: JobRecord, node: str) -> bool:
    """A rank that died just before its node did was part of that loss, which costs nothing."""
    restarts = job.restarts
    if restarts.last_node != node or turn.now - restarts.last_time > 4 * SETTLE_SECONDS:
        return False
    restarts.total -= 1
    restarts.without_progress -= 1
    restarts.last_node = ""
    return True


def fail(turn: Turn, job: JobRecord, diagnosis: Diagnosis) -> None:
    diagnosis = _explained(turn, job, diagnosis)
    if job.restarts.total:
        gave_up = f"The job gave up after {counted(job.restarts.total, 'restart')}."
        diagnosis = replace(diagnosis, advice=f"{gave_up} {diagnosis.advice}".strip())
    job.diagnosis = diagnosis
    hosts.strike(turn, diagnosis)
    conclude(turn, job, "failed")


def succeed(turn: Turn, job: JobRecord, in_rank_order: Sequence[WorkerRecord]) -> None:
    job.results = tuple(result_blob(w.id) if w.status.returned else None for w in in_rank_order)
    job.alarm = job.alarm if job.alarm and job.alarm.kind == "straggler" else None
    explanations.succeed(job, in_rank_order)
    conclude(turn, job, "succeeded")


def conclude(turn: Turn, job: JobRecord, outcome: Outcome) -> None:
    if job.outcome is None:
        job.outcome, job.waiting = outcome, ""
        job.attempt_since = turn.now


def ranks_of(job: JobRecord) -> list[RankOutcome]:
    return [outcome_of(w) for w in job.active_workers() if w.place.kind != "helper"]


def _explained(turn: Turn, job: JobRecord, diagnosis: Diagnosis) -> Diagnosis:
    return explanations.explained(turn.state, job, diagnosis, ranks_of(job))


def _is_transient(state: State, job: JobRecord, cause: Diagnosis) -> bool:
    """A bug, or a lack of something, would only come again."""
    if any(worker.status.lost_files for worker in job.active_workers()):
        return True
    if cause.kind == "gpu_fault":
        return hosts.can_replace(state, cause)
    is_killed = cause.exit_code in _FATAL_SIGNALS.get(cause.kind, ())
    return is_killed or cause.kind in _TRANSIENT_KINDS


def _progressed(turn: Turn, job: JobRecord) -> bool:
    if job.step is None:
        return turn.now - job.attempt_since > PROGRESS_SECONDS
    return job.step > job.restarts.best_step
