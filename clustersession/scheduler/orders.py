"""Each node's orders, which follow from the state."""

from dataclasses import dataclass, replace

from clustersession.model.checkpoint_names import run_id
from clustersession.model.orders import NO_JOB, Label, LoopOrder, NodeOrders, Peer, WorkerOrder
from clustersession.scheduler import attempts, cells, expiry, network, ray, spending
from clustersession.scheduler.policy import Context, PlacedWorker, Plan, find_runtime
from clustersession.scheduler.state import JobRecord, Node, State, WorkerRecord

_MOST_ADDRESSES = 64  # or the orders' size would grow with the square of the session's


@dataclass(frozen=True)
class _Shared:
    """What is the same for all workers."""

    addresses: tuple[str, ...]
    money_ends: float | None


def orders_for_nodes(state: State, session_id: str, ray_token: str = "") -> dict[str, NodeOrders]:
    ring = network.ring_of(state)
    up = {name: state.nodes[name] for name in ring}
    peers = {name: _peer(node) for name, node in up.items()}
    probed = {name for name, node in up.items() if network.is_probed(node)}
    addresses = {address for peer in peers.values() for address in peer.addresses}
    if len(addresses) > _MOST_ADDRESSES:
        addresses = {node.address for node in up.values()}
    listed = tuple(sorted(addresses)) if len(addresses) <= _MOST_ADDRESSES else ()
    shared = _Shared(listed, spending.runs_out_at(state))
    workers: dict[str, list[WorkerOrder]] = {name: [] for name in up}
    for job, own in (
        (cells.as_job(state), state.cells.workers),
        (state.current_job, state.workers),
    ):
        for worker, plan in plans(state, job, own, session_id) if job else ():
            assert job is not None
            workers[worker.node].append(_worker_order(state, job, worker, plan, shared))
    for worker in state.ray.workers.values():
        workers[worker.node].append(ray.order_for(state, worker, ray_token))
    return {
        name: NodeOrders(
            tuple(sorted(orders, key=lambda order: order.id)),
            up[name].used_ports,
            tuple(peers[peer.name] for peer in ring[name] if peer.name in probed),
        )
        for name, orders in workers.items()
    }


def plans(
    state: State, job: JobRecord, workers: dict[int, WorkerRecord], session_id: str
) -> list[tuple[WorkerRecord, Plan]]:
    members = {id: _member(state, worker) for id, worker in workers.items()}
    head = _member(state, state.ray.head) if state.ray.head else None
    context = Context(run_id(session_id, job.id), list(members.values()), head)
    runtime, spec = find_runtime(job.spec.runtime), job.spec
    resumed = replace(
        spec, program=replace(spec.program, args=spec.program.args + spec.resume_args)
    )
    return [
        (w, runtime.plan(resumed if w.place.seat.attempt > 1 else spec, members[w.id], context))
        for w in workers.values()
        if not w.status.gone
    ]


def _member(state: State, worker: WorkerRecord) -> PlacedWorker:
    node = state.nodes.get(worker.node)  # one whose worker is gone may be gone too
    address, folder = (node.address, node.facts.folder) if node and node.facts else ("", "")
    return PlacedWorker(worker.place, worker.node, address, f"{folder}/w{worker.id}", worker.status)


def _peer(node: Node) -> Peer:
    facts = attempts.facts_of(node)
    addresses = dict.fromkeys([node.address, *(each.address for each in facts.interfaces)])
    return Peer(facts.identity, tuple(addresses), facts.probe_port, suspect=node.silent)


def _worker_order(
    state: State, job: JobRecord, worker: WorkerRecord, plan: Plan, shared: _Shared
) -> WorkerOrder:
    first, node = worker.place.seat, state.nodes[worker.node]
    label = Label(job.id, first.attempt, first.rank, worker.place.role)
    interface = node.interface.name if node.interface else ""
    loop_order = None
    if job.elastic and worker.loop:
        loop_order = LoopOrder(
            job.elastic.directive,
            worker.seat,
            tuple(job.elastic.broken),
            shared.addresses,
            leave=worker.leaving is not None,
            trained=job.elastic.trained,
            interface=interface,
            interrupted_edit=job.elastic.interrupted_edit,
            save_at=expiry.save_at(node, shared.money_ends),
        )
    return WorkerOrder(
        worker.id,
        cells.label_of(worker) if job.id == NO_JOB else label,
        plan.program,
        plan.env,
        worker.place.local_rank,
        worker.place.threads,
        worker.stop_within,
        loop_order,
        job.spec.signal,
        interface,
        waits_for=plan.waits_for,
        inside=worker.inside,
        preparation=plan.preparation,
    )
