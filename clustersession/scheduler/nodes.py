"""Works toward the wanted number of nodes."""

from clustersession.diagnosis.first_cause import of_lost_node
from clustersession.model.snapshot import Diagnosis
from clustersession.scheduler import (
    attempts,
    checkpoints,
    expiry,
    files_release,
    freezes,
    hosts,
    network,
    spares,
    spending,
)
from clustersession.scheduler.state import Drain, JobRecord, Node, State, WorkerRecord
from clustersession.scheduler.turn import Allocate, Boot, Turn

BOOT_SECONDS = 900.0  # setup and imports can be slow on a network file system
BOOT_TRIES = 3
RESUME_SECONDS = 20.0  # for the links and probes of a node that was suspended to recover
DRAIN_SECONDS = 30.0  # on top of the job's own grace
HANDOVER_SECONDS = 600.0


def name_of(number: int) -> str:
    return f"node-{number}"


def reconcile(turn: Turn) -> None:
    state = turn.state
    for node in list(state.nodes.values()):
        if node.phase == "booting" and node.allocation and not node.suspended:
            limit = node.allocation.boot_seconds + BOOT_SECONDS
            if turn.passed(node.since + limit):
                lose(turn, node, f"it was not ready after {limit:.0f} s")
    _check_network(turn)
    if expiry.review(turn):
        stop_session(turn, "The session is stopping, since its time is up.")
    ready = sum(node.usable for node in state.nodes.values())
    ready_spares = sum(node.spare and node.phase == "ready" for node in state.nodes.values())
    state.started |= ready + ready_spares >= state.wanted - state.unreplaced + spares.wanted(state)
    if reason := spending.reason_to_stop(turn):
        checkpoints.keep_for_later(state)
        stop_session(turn, reason)
    staying = [node for node in state.nodes.values() if node.staying and not node.retiring]
    state.unreplaced = min(state.unreplaced, state.wanted)
    size = state.wanted - state.unreplaced
    spares.promote(turn, staying, size)
    for is_spare, count in ((False, size), (True, spares.wanted(state))):
        own = [node for node in staying if node.spare == is_spare]
        for _ in range(count - len(own)):
            _request(turn, is_spare)
        if count < len(own):
            for node in _in_release_order(state, own)[: len(own) - count]:
                node.drain = Drain("release", turn.now)


def finish_drains(turn: Turn) -> None:
    """Restart or release the nodes that the job has moved off, or should have by now."""
    state = turn.state
    draining = [node for node in state.nodes.values() if node.drain]
    served = _jobs_and_workers(state) if draining else {}
    jobs = state.running_jobs if draining else ()
    held = {job.id: checkpoints.is_held_by_a_staying_node(state, job) for job in jobs}
    for node in draining:
        assert node.drain is not None
        job, workers = served.get(node.name, (None, []))
        deadline = node.drain.since + (
            _drain_seconds(node, job, workers, held[job.id]) if job else DRAIN_SECONDS
        )
        if node.retiring and node.term and not state.stopping:
            deadline = max(deadline, node.term.ends_at)  # its successor may be slow to set up
        at_work = workers or any(each.needs(state, node) for each in state.services.values())
        if at_work and not turn.passed(deadline):
            continue
        if job and any(checkpoints.is_held_back(state, job, worker) for worker in workers):
            continue
        cause = f"{node.name} was ended, its ranks not having stopped in time"
        if workers:
            turn.note("drain_forced", f"{cause}.", node.name)
            turn.wake_at = turn.now
        elif state.stopping:
            cause = "The session was stopped"
        if node.drain.then == "release":
            release(turn, node, cause)
        else:
            _lose_workers(turn, node, cause)
            node.boot += 1
            boot(turn, node)
    is_empty = not state.nodes and not state.first_job and files_release.is_done(state)
    if state.stopping and is_empty and not state.stopped:
        state.stopped = True
        turn.note("stopped", "The session has stopped.")


def _jobs_and_workers(state: State) -> dict[str, tuple[JobRecord, list[WorkerRecord]]]:
    """Each node's job, and those of the job's workers there that are not gone."""
    served: dict[str, tuple[JobRecord, list[WorkerRecord]]] = {}
    for job in reversed(state.running_jobs):
        served.update({name: (job, []) for name in job.held_nodes()})
        for worker in job.workers.values():
            if not worker.status.gone:
                served[worker.node][1].append(worker)
    return served


def boot(turn: Turn, node: Node) -> None:
    node.phase, node.since = "booting", turn.now
    node.facts = node.drain = node.interface = None
    node.silent = node.late = node.warmed = False
    node.reach, node.misses, node.frozen_peers, node.detail = {}, (), (), ""
    node.ports = node.used_ports = ()
    turn.effects.append(Boot(node.name, node.boot))


def release(turn: Turn, node: Node, cause: str) -> None:
    """The node goes back to its provider once `files_release` finds no results on it."""
    node.phase, node.drain, node.detail = "releasing", None, ""
    _lose_workers(turn, node, cause)


def lose(turn: Turn, node: Node, reason: str, hopeless: bool = False) -> None:
    """The node died, or never came up, without anyone asking for that."""
    state, was_ready, was_wanted = turn.state, node.phase == "ready", node.staying
    what = "was lost" if was_ready else "could not start"
    where = f" ({node.allocation.host})" if node.allocation and state.spec.remote else ""
    cause, message = f"{node.name} {what}", f"{node.name}{where} {what}: {reason.rstrip('.')}."
    turn.note("node_lost" if was_ready else "node_failed", message, node.name)
    charged = False
    if (job := state.job_on(node.name)) and not job.outcome:
        charged = attempts.refund(turn, job, node.name)
        ranks = [w.seat.rank for w in job.active_workers() if w.node == node.name and w.seat]
        if ranks or charged:
            others = sum(
                w.node != node.name and w.place.kind != "helper" for w in job.active_workers()
            )
            job.diagnosis = of_lost_node(node.name, min(ranks, default=None), message, others)
            if job.diagnosis.kind == "host_oom":
                _blame_job(turn, job, job.diagnosis)
    files_release.note_abrupt_end(state, node.name)
    release(turn, node, cause)
    if was_ready and not charged:
        hosts.strike(turn, of_lost_node(node.name, None, message, 0))
    if not was_wanted or (hopeless and not was_ready and hosts.take_back_one(turn)):
        return
    if not was_ready:
        state.boot_failures += 1
    is_final = hopeless or state.boot_failures >= BOOT_TRIES or not state.spec.auto_replace
    if is_final and not spares.give_up_one(state) and not node.spare:
        state.unreplaced += 1
        state.problem = message
        if not state.started and not was_ready:
            stop_session(turn, "The session is stopping, since it could not start.")


def _blame_job(turn: Turn, job: JobRecord, diagnosis: Diagnosis) -> None:
    """A job that fills its node's memory would do so on each replacement, without end."""
    if attempts.may_restart(turn, job, diagnosis, transient=True):
        attempts.charge(turn, job, diagnosis)
    else:
        attempts.fail(turn, job, diagnosis)


def suspend(turn: Turn, node: Node, suspended: bool) -> None:
    node.suspended = suspended
    if suspended:
        turn.note("node_suspended", f"{node.name} is suspended by its provider.", node.name)
    else:
        node.since = node.resumed_at = turn.now
        turn.note("node_resumed", f"{node.name} is no longer suspended.", node.name)


def stop_session(turn: Turn, message: str) -> None:
    state = turn.state
    if state.stopping:
        return
    turn.note("stop", message)
    state.stopping, state.wanted = True, 0
    for job in state.jobs:
        attempts.conclude(turn, job, "cancelled")


def _check_network(turn: Turn) -> None:
    state = turn.state
    while True:
        doubted = _without_suspended(turn, network.doubted(state))
        if not (evictions := network.evictions(turn, doubted)):
            break
        for node, reason in evictions:
            node.silent = node.unheard  # so that its release does not wait long for it
            lose(turn, node, reason)
    network.choose_interfaces(turn, doubted)
    freezes.drop_ranks(turn, _without_suspended(turn, freezes.suspects(state)))
    ring = network.ring_of(state, lambda node: node.phase == "booting" and node.warmed)
    for node in map(state.nodes.__getitem__, ring):
        if network.is_checked(node, ring):
            node.phase, node.detail, state.boot_failures = "ready", "", 0
            where = f" on {node.allocation.host}" if node.allocation and state.spec.remote else ""
            turn.note("node_ready", f"{node.name} is ready{where}.", node.name)


def _without_suspended(turn: Turn, ring: network.Ring) -> network.Ring:
    """Probes of a suspended node, or by one, say nothing of the network."""

    def counts(node: Node) -> bool:
        is_settled = node.resumed_at is None or turn.passed(node.resumed_at + RESUME_SECONDS)
        return is_settled and not node.suspended

    nodes = turn.state.nodes
    return {name: list(filter(counts, ring[name])) for name in ring if counts(nodes[name])}


def _request(turn: Turn, spare: bool) -> None:
    node = Node(name_of(turn.state.nodes_made), since=turn.now, spare=spare)
    turn.state.nodes_made += 1
    turn.state.nodes[node.name] = node
    turn.note(
        "node_requested", f"{node.name} was requested{' as a spare' if spare else ''}.", node.name
    )
    turn.effects.append(Allocate(node.name))


def _in_release_order(state: State, nodes: list[Node]) -> list[Node]:
    """Nodes that are not ready first, then silent ones, then idle ones, then the newest."""
    busy = {worker.node for job in state.running_jobs for worker in job.active_workers()}
    # A job can spare what it has beyond its fewest. Then the newest job gives up all of its own.
    costs = {
        name: (2 if place < job.fewest_nodes else 1, -job.id)
        for job in state.running_jobs
        for place, name in enumerate(job.nodes)
    }
    leaders = {service.leader for service in state.services.values()}
    newest_first = nodes[::-1]
    newest_first.sort(
        key=lambda n: (
            n.phase == "ready" and n.drain is None,
            n.phase != "requested",
            not n.silent,
            n.name in leaders,
            n.name in busy,
            costs.get(n.name, (0, 0)),
        )
    )
    return newest_first


def _lose_workers(turn: Turn, node: Node, cause: str) -> None:
    for job in turn.state.running_jobs:
        for worker in job.workers.values():
            if worker.node == node.name:
                attempts.lose_worker(turn, job, worker, cause)
    for service in turn.state.services.values():
        service.lose_node(turn, node, cause)


def _drain_seconds(
    node: Node, job: JobRecord, workers: list[WorkerRecord], held_elsewhere: bool
) -> float:
    # A rank that is out of reach, and has been given up, will hand nothing over.
    awaited = (worker for worker in workers if worker.stop_within is None or not node.silent)
    if any(worker.holds_shard or (worker.holds and not held_elsewhere) for worker in awaited):
        return HANDOVER_SECONDS
    return DRAIN_SECONDS + job.spec.grace
