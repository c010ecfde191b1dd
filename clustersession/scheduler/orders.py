"""Each node's orders, which follow from the state."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from clustersession.model.checkpoint_names import run_id
from clustersession.model.orders import Label, LoopOrder, NodeOrders, Peer, WorkerOrder
from clustersession.model.specs import FIRST_SIZE_VARIABLE, JOINING_VARIABLE
from clustersession.scheduler import attempts, checkpoints, expiry, files, network, spending
from clustersession.scheduler.policy import PlacedWorker, Plan, PlanContext, policy_of
from clustersession.scheduler.state import JobRecord, Node, State, WorkerRecord

_MOST_ADDRESSES = 64  # or the orders' size would grow with the square of the session's


@dataclass(frozen=True)
class OrderContext:
    """What is the same for all workers."""

    session_id: str
    token: str  # a secret for services to authenticate with
    addresses: tuple[str, ...]
    money_ends: float | None


def orders_for_nodes(state: State, session_id: str, token: str = "") -> dict[str, NodeOrders]:
    ring = network.ring_of(state)
    up = {name: state.nodes[name] for name in ring}
    peers = {name: _peer(node) for name, node in up.items()}
    probed = {name for name, node in up.items() if network.is_probed(node)}
    addresses = {address for peer in peers.values() for address in peer.addresses}
    if len(addresses) > _MOST_ADDRESSES:
        addresses = {node.address for node in up.values()}
    listed = tuple(sorted(addresses)) if len(addresses) <= _MOST_ADDRESSES else ()
    context = OrderContext(session_id, token, listed, spending.runs_out_at(state))
    workers: dict[str, list[WorkerOrder]] = {name: [] for name in up}
    for node, order in _worker_orders(state, context):
        workers[node].append(files.with_files(state, node, order))
    return {
        name: NodeOrders(
            tuple(sorted(orders, key=lambda order: order.id)),
            up[name].used_ports,
            tuple(peers[peer.name] for peer in ring[name] if peer.name in probed),
            state.debug,
        )
        for name, orders in workers.items()
    }


def plans(
    state: State, job: JobRecord, workers: Mapping[int, WorkerRecord], session_id: str
) -> list[tuple[WorkerRecord, Plan]]:
    placed = {id: PlacedWorker.of(state, worker) for id, worker in workers.items()}
    context = PlanContext(run_id(session_id, job.id), list(placed.values()), state)
    policy, spec = policy_of(job.spec.runtime), job.spec
    resumed = replace(
        spec, program=replace(spec.program, args=spec.program.args + spec.resume_args)
    )
    return [
        (w, policy.plan(resumed if w.place.seat.attempt > 1 else spec, placed[w.id], context))
        for w in workers.values()
        if not w.status.gone
    ]


def worker_order(
    state: State, job: JobRecord, worker: WorkerRecord, plan: Plan, context: OrderContext
) -> WorkerOrder:
    first, node = worker.place.seat, state.nodes[worker.node]
    interface = node.interface.name if node.interface else ""
    loop_order = None
    if job.elastic and worker.loop:
        loop_order = LoopOrder(
            job.elastic.directive,
            worker.seat,
            tuple(job.elastic.broken),
            context.addresses,
            leave=worker.leaving is not None,
            must_save=job.outcome is None,
            trained=checkpoints.must_resume(job, job.elastic),
            interface=interface,
            interrupted_edit=job.elastic.interrupted_edit,
            save_at=expiry.save_at(node, context.money_ends),
        )
    return WorkerOrder(
        worker.id,
        Label(job.id, first.attempt, first.rank, worker.place.role),
        plan.program,
        {**plan.env, **_late_start(job, worker)},
        worker.place.local_rank,
        worker.place.threads,
        worker.stop_within,
        loop_order,
        job.spec.signal,
        interface,
        watch_saves=job.awaits_saves_since is not None and job.elastic is None,
        waits_for=plan.waits_for,
        config=plan.config,
        answer=worker.answer,
        profiles=worker.profiles,
    )


def _late_start(job: JobRecord, worker: WorkerRecord) -> dict[str, str]:
    """A framework's script sets itself up on a new rank as it did at the job's first size."""
    size = job.elastic.first_size if job.elastic else 0
    if not size or worker.place.seat.port:  # only the first attempt's ranks start with a port
        return {}
    others = [other for other in job.active_workers() if other is not worker]
    joins = any(other.holds for other in others)
    # Where none holds the state, the oldest is seated first, and so must start as rank 0.
    rank = max(worker.place.seat.rank, 1) if joins else sum(o.id < worker.id for o in others)
    rank = min(rank, size - 1)
    variables = {"RANK": str(rank), "WORLD_SIZE": str(size), FIRST_SIZE_VARIABLE: str(size)}
    return {**variables, JOINING_VARIABLE: "1"} if joins else variables


def _worker_orders(state: State, context: OrderContext) -> Iterator[tuple[str, WorkerOrder]]:
    for service in state.services.values():
        yield from service.orders(state, context)
    for job in state.running_jobs:
        for worker, plan in plans(state, job, job.workers, context.session_id):
            yield worker.node, worker_order(state, job, worker, plan, context)


def _peer(node: Node) -> Peer:
    facts = attempts.facts_of(node)
    addresses = dict.fromkeys([node.address, *(each.address for each in facts.interfaces)])
    return Peer(facts.identity, tuple(addresses), facts.probe_port, suspect=node.silent)
