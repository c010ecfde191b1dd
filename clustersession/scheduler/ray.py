"""Keeps a Ray node on each of the session's nodes, from when Ray is first wanted."""

from dataclasses import replace

from clustersession.diagnosis.first_cause import first_cause
from clustersession.diagnosis.outcomes import RankOutcome
from clustersession.model.orders import NO_JOB, NO_RANK, Label, Placement, Seat, WorkerOrder
from clustersession.model.specs import Program
from clustersession.model.words import counted
from clustersession.runtimes.ray.messages import RayOrder, RayView
from clustersession.scheduler import attempts
from clustersession.scheduler.state import JobRecord, Node, State, WorkerRecord
from clustersession.scheduler.turn import Turn

START_TRIES = 3
START_SECONDS = 300.0
DRAIN_SECONDS = 25.0
_PLACE = Placement(Seat(0, NO_RANK, 0, "", 0), 0, 0, 0, 0, threads=1, role="ray", duty="helper")


def want(state: State) -> None:
    state.ray.wanted, state.ray.problem, state.ray.failures = True, None, {}


def reconcile(turn: Turn) -> None:
    state, ray = turn.state, turn.state.ray
    for worker in ray.active_workers():
        _review(turn, worker)
    if ray.head and not state.nodes[ray.head.node].usable and not state.stopping:
        _lose_head(turn, f"{ray.head.node} is leaving or restarting")
    _check_versions(turn)
    if not ray.wanted or ray.problem or (state.stopping and not state.current_job):
        attempts.stop(ray.active_workers(), within=0)
    for worker in list(ray.workers.values()):
        if worker.status.gone:
            del ray.workers[worker.id]
    if ray.head and ray.head.status.ray:
        ray.dead = [id for id in ray.dead if id not in ray.head.status.ray.buried]
    if ray.wanted and not ray.problem and (ray.head or not ray.workers):
        _add_workers(turn)
    if ray.head and not ray.started and obstacle(state, state.wanted) is None:
        ray.started = True
        turn.note("ray_ready", f"Ray is ready on {counted(len(registered(state)), 'node')}.")


def lose_node(turn: Turn, node: Node, cause: str) -> None:
    for worker in list(turn.state.ray.workers.values()):
        if worker.node == node.name:
            _part_with(turn, worker, cause)
            del turn.state.ray.workers[worker.id]


def registered(state: State) -> list[WorkerRecord]:
    return [w for w in state.ray.active_workers() if w.status.ray and w.status.ray.id]


def is_draining_on(state: State, node: Node) -> bool:
    """At the session's end the driver goes first, or it would complain of each node."""
    job = state.current_job
    is_needed = not state.stopping or bool(job and job.spec.runtime == "ray" and state.workers)
    return is_needed and any(worker.node == node.name for worker in registered(state))


def has_let_go_of(state: State, job: JobRecord) -> bool:
    """Whether all that Ray's workers wrote for the job is on its way."""
    heard = (w for w in state.ray.active_workers() if not state.nodes[w.node].silent)
    return all(worker.status.serving != job.id for worker in heard)


def obstacle(state: State, need: int) -> str | None:
    ready = [worker for worker in registered(state) if state.nodes[worker.node].usable]
    usable = sum(node.usable for node in state.nodes.values())
    if usable < max(1, need):
        return attempts.shortage(state, usable, max(1, need))
    given_up = sum(_is_given_up(state, node) for node in state.nodes.values())
    if not any(worker is state.ray.head for worker in ready) or len(ready) < usable - given_up:
        return f"Ray is starting, and {len(ready)} of {counted(usable, 'node')} have joined it."
    return None


def view(state: State) -> RayView | None:
    ray = state.ray
    if not ray.wanted or state.stopping:
        return None
    if ray.problem:
        return RayView("failed", 0, reason=ray.problem)
    reason = obstacle(state, state.wanted - state.unreplaced) or ""
    seen = RayView("ready" if ray.started else "starting", len(registered(state)), reason=reason)
    if ray.head and (said := ray.head.status.ray):
        seen = replace(seen, head=ray.head.node, address=said.head)
        seen = replace(seen, dashboard=said.dashboard, client_port=said.client_port)
    return seen


def order_for(state: State, worker: WorkerRecord, token: str) -> WorkerOrder:
    """Its label and program are those of the job that Ray's workers now work for, if any."""
    ray, node, job = state.ray, state.nodes[worker.node], state.current_job
    label = Label(NO_JOB, 0, NO_RANK, "ray")
    program = Program("cell", "", folder=ray.folder, home=ray.folder)
    if job and job.spec.runtime == "ray" and state.workers:
        label, program = replace(label, job=job.id, attempt=job.attempt), job.spec.program
    facts = attempts.facts_of(node)
    staying = (n for n in state.nodes.values() if n.staying or n is node)
    is_local = state.spec.provider == "local"  # where those that still boot will share it too
    sharing = sum(n.facts.cpu_pool == facts.cpu_pool if n.facts else is_local for n in staying)
    order = RayOrder(
        token,
        node.name,
        node.address,
        cpus=max(facts.ranks, facts.cpus // sharing),
        gpus=facts.gpus,
        neighbours=sharing,
        memory=node.allocation.memory if node.allocation else None,
        head=_head_address(state, worker),
        is_whole=ray.started,
        clients=ray.clients,
        dead=tuple(ray.dead) if worker is ray.head else (),
        drain_seconds=DRAIN_SECONDS if node.drain and not state.stopping else None,
    )
    interface = node.interface.name if node.interface else ""
    return WorkerOrder(
        worker.id, label, program, {}, 0, 1, worker.stop_within, interface=interface, ray=order
    )


def _head_address(state: State, worker: WorkerRecord) -> str | None:
    head = state.ray.head
    said = head.status.ray if head else None
    if said is None or worker.status.ray is None:
        return None
    if worker is not head:
        return said.head or None
    return "" if said.id or all(each.status.ray for each in state.ray.active_workers()) else None


def _review(turn: Turn, worker: WorkerRecord) -> None:
    ray, node = turn.state.ray, turn.state.nodes[worker.node]
    has_joined = bool(worker.status.ray and worker.status.ray.id)
    if worker.stop_within is not None:
        return
    if node.drain and worker is not ray.head and not (has_joined and worker.alive):
        _part_with(turn, worker, "")
    elif not worker.alive:
        cause = first_cause([RankOutcome(NO_RANK, worker.node, worker.status, "Ray")])
        hopeless = cause is not None and cause.kind in ("import_error", "cannot_start")
        _failed(turn, worker, str(cause or f"Ray on {node.name} has ended."), hopeless)
    elif not has_joined and turn.passed(ray.since[worker.node] + START_SECONDS):
        _failed(turn, worker, f"Ray on {node.name} has not started in {START_SECONDS:.0f} s.", True)
    elif has_joined and turn.now - ray.since[worker.node] > START_SECONDS:
        ray.failures.pop(worker.node, None)


def _failed(turn: Turn, worker: WorkerRecord, why: str, hopeless: bool) -> None:
    ray, sentence = turn.state.ray, why.partition("\n")[0]
    tries = ray.failures[worker.node] = ray.failures.get(worker.node, 0) + 1
    if hopeless or tries >= START_TRIES:
        ray.failures[worker.node] = START_TRIES
        if ray.started and worker is not ray.head:
            sentence += " Ray goes on without that node."
        else:
            ray.problem = why
    turn.note("ray_failed", sentence, worker.node)
    _part_with(turn, worker, f"Ray on {worker.node} failed")


def _check_versions(turn: Turn) -> None:
    head = turn.state.ray.head
    for worker in turn.state.ray.active_workers():
        own, theirs = worker.status.ray, head.status.ray if head else None
        if head and own and theirs and own.version != theirs.version:
            why = (
                f"{worker.node} has {own.version}, and {head.node} has {theirs.version}. "
                "Ray needs the very same on every node; see start's `python=` and `setup=`."
            )
            _failed(turn, worker, why, hopeless=True)


def _part_with(turn: Turn, worker: WorkerRecord, cause: str) -> None:
    ray = turn.state.ray
    if worker is ray.head:
        _lose_head(turn, cause)
    elif worker.stop_within is None and worker.status.ray and worker.status.ray.id:
        ray.dead.append(worker.status.ray.id)
    attempts.stop([worker], within=0)


def _lose_head(turn: Turn, cause: str) -> None:
    state, ray, job = turn.state, turn.state.ray, turn.state.current_job
    if ray.head and ray.started and not state.stopping and not ray.problem:
        message = (
            f"Ray lost its head, since {cause}, and starts again. Its objects, actors and running "
            "tasks are gone, and files such as checkpoints stay."
        )
        drives = job is not None and job.spec.runtime == "ray" and not job.outcome
        then = "The driver starts from its beginning." if drives else "s.ray() connects again."
        turn.note("ray_head_lost", f"{message} {then}", ray.head.node, job.id if job else None)
        if job and drives:
            job.warning = f"{message} {then}"
    attempts.stop(ray.active_workers(), within=0)
    ray.started, ray.dead = False, []


def _add_workers(turn: Turn) -> None:
    state, ray = turn.state, turn.state.ray
    taken = {worker.node for worker in ray.workers.values()}
    for node in sorted(state.nodes.values(), key=lambda node: node.retiring):
        if node.usable and not (node.silent or node.name in taken or _is_given_up(state, node)):
            worker = attempts.new_worker(state, node, _PLACE)
            ray.head_id = ray.head.id if ray.head else worker.id
            ray.workers[worker.id], ray.since[node.name] = worker, turn.now
            turn.passed(turn.now + START_SECONDS)


def _is_given_up(state: State, node: Node) -> bool:
    return node.usable and state.ray.failures.get(node.name, 0) >= START_TRIES
