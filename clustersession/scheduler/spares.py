"""Ready nodes beyond the session's size, which take over when a node goes or the size grows.

An elastic job's script runs on a spare as far as its loop, as it would on any new node.
"""

from clustersession.scheduler import attempts, elastic_failures, regrouping
from clustersession.scheduler.policy import policy_of
from clustersession.scheduler.state import JobRecord, Node, State, WorkerRecord
from clustersession.scheduler.turn import Turn


def wanted(state: State) -> int:
    """A session of no nodes costs nothing, and the size comes first where hosts are few."""
    count = max(0, state.spec.spares - state.spares_given_up) if state.wanted else 0
    if state.capacity:
        return min(count, max(0, state.capacity.nodes - len(state.set_aside) - state.wanted))
    return count


def give_up_one(state: State) -> bool:
    """In place of a node that will not be replaced. False if there is none."""
    if has_one := wanted(state) > 0:
        state.spares_given_up += 1
    return has_one


def promote(turn: Turn, staying: list[Node], size: int) -> None:
    """A node that has yet to come up gives its place to a spare that is ready."""
    awaited = _awaited(turn.state)
    spares = [node for node in staying if node.spare]
    spares.sort(key=lambda node: (not _is_ready(node), node.name not in awaited))
    members = [node for node in staying if not node.spare]
    coming = [node for node in members if node.phase != "ready" and node.boot == 1]
    missing = size - len(members)
    for node in spares:
        if missing > 0:
            missing -= 1
        elif coming and _is_ready(node) and turn.state.started:
            coming.pop().spare = True
        else:
            return
        node.spare = False
        if node.phase == "ready" and turn.state.started:
            turn.note("spare_taken", f"{node.name} was a spare, and now works.", node.name)


def enlist_standbys(state: State) -> None:
    """The ranks on a node that is no longer a spare become its job's newcomers."""
    for job in state.running_jobs:
        for worker in _standbys(job):
            node = state.nodes.get(worker.node)
            worker.standby = not (node and node.usable and worker.alive and job.elastic)


def reconcile_standbys(turn: Turn) -> None:
    state = turn.state
    for job in state.running_jobs:
        for worker in _standbys(job):
            _review(turn, job, worker)
    taken = {worker.node for job in state.running_jobs for worker in job.workers.values()}
    free = [n for n in state.nodes.values() if n.spare and _is_ready(n) and n.name not in taken]
    for node in free:
        if jobs := [job for job in state.running_jobs if _could_join(job, node)]:
            _start_standbys(state, min(jobs, key=lambda it: len(_standbys(it))), node)
    _even_out(state)


def _even_out(state: State) -> None:
    """The first job to settle takes every spare, and hands one over to a job that has none."""
    held = {job.id: {worker.node for worker in _standbys(job)} for job in state.running_jobs}
    ready = [node for node in state.nodes.values() if node.spare and _is_ready(node)]
    if not ready or {node.name for node in ready} - set().union(*held.values()):
        return  # one is free, or soon will be
    giver = max(state.running_jobs, key=lambda job: len(held[job.id]))
    lacking = [job for job in state.running_jobs if not held[job.id]]
    for node in ready if len(held[giver.id]) > 1 else ():
        if node.name in held[giver.id] and any(_could_join(job, node) for job in lacking):
            attempts.stop((w for w in _standbys(giver) if w.node == node.name), within=0)
            return


def _awaited(state: State) -> set[str]:
    """The spares on which a job that lacks a node has its script waiting."""
    usable = {node.name for node in state.nodes.values() if node.usable}
    short = (job for job in state.running_jobs if len(usable.intersection(job.nodes)) < job.share)
    return {worker.node for job in short for worker in _standbys(job)}


def _is_ready(node: Node) -> bool:
    return node.phase == "ready" and node.drain is None and not node.silent


def _standbys(job: JobRecord) -> list[WorkerRecord]:
    return [w for w in job.workers.values() if w.standby and w.stop_within is None]


def _review(turn: Turn, job: JobRecord, worker: WorkerRecord) -> None:
    node, elastic = turn.state.nodes.get(worker.node), job.elastic
    is_needed = job.outcome is None and node and node.phase == "ready" and node.drain is None
    if is_needed and elastic and not worker.alive:
        elastic.failed_joins[worker.node] = elastic.failed_joins.get(worker.node, 0) + 1
        message = f"The script of job {job.id} ended on the spare {worker.node}, before its loop."
        turn.note("join_failed", message, worker.node, job.id)
    if not (is_needed and elastic and worker.alive):
        attempts.stop((w for w in _standbys(job) if w.node == worker.node), within=0)


def _could_join(job: JobRecord, node: Node) -> bool:
    elastic = job.elastic
    if job.outcome or not elastic or not policy_of(job.spec.runtime).owns_processes:
        return False
    is_fit = node.name not in elastic_failures.nodes_that_cannot_join(elastic)
    return is_fit and regrouping.is_settled(job)


def _start_standbys(state: State, job: JobRecord, spare: Node) -> None:
    policy, nodes = policy_of(job.spec.runtime), attempts.candidates(state, job)
    # It is placed as it would be if it took over from the last node.
    for node, place in attempts.placements(job, [*(nodes[:-1] or nodes), spare], port=0):
        if node is spare and policy.can_join(state, node, place):
            attempts.add_worker(state, job, node, place).standby = True
