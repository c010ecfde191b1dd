"""Each node's orders, which follow from the state."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from clustersession.model.checkpoint_names import run_id
from clustersession.model.orders import Label, LoopOrder, NodeOrders, Peer, WorkerOrder
from clustersession.model.specs import FIRST_SIZE_VARIABLE, JOINING_VARIABLE, JobSpec
from clustersession.scheduler import attempts, checkpoints, expiry, files, network, pacing, spending
from clustersession.scheduler.memo import Memo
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


class Orders:
    """Works out an order again only if something that it follows from has changed."""

    def __init__(self, session_id: str, token: str = "") -> None:
        self._session_id, self._token = session_id, token
        self._peers: Memo[str, Peer] = Memo()
        self._workers: Memo[int, WorkerOrder] = Memo()
        self._jobs: Memo[int, object] = Memo()  # a mark for each version of what its workers share
        self._nodes: Memo[str, NodeOrders] = Memo()
        self._ring: list[Peer | None] = []  # None for a node that is not probed
        self._neighbours: list[tuple[Peer, ...]] = []

    def for_nodes(self, state: State) -> dict[str, NodeOrders]:
        """Orders that are as before are the same objects as before."""
        up = network.nodes_up(state)
        peers = [
            self._peers.get(n.name, (n.facts, n.interface, n.silent, n.late), _peer, n) for n in up
        ]
        context = OrderContext(
            self._session_id, self._token, _addresses(up, peers), spending.runs_out_at(state)
        )
        workers: dict[str, list[WorkerOrder]] = {node.name: [] for node in up}
        for name, order in self._worker_orders(state, context):
            workers[name].append(files.with_files(state, name, order))
        usual, closer, found = pacing.usual_pace(state), pacing.closer_paces(state), {}
        for node, neighbours in zip(up, self._probed_by(up, peers), strict=True):
            pace = closer.get(node.name, usual)
            parts = (workers[node.name], node.used_ports, neighbours, state.debug, pace)
            found[node.name] = self._nodes.get(node.name, parts, _node_orders, *parts)
        for memo in (self._peers, self._workers, self._jobs, self._nodes):
            memo.drop_unused()
        return found

    def _probed_by(self, up: list[Node], peers: list[Peer]) -> list[tuple[Peer, ...]]:
        ring = [peer if network.is_probed(n) else None for n, peer in zip(up, peers, strict=True)]
        if ring != self._ring:
            self._ring = ring
            self._neighbours = [tuple(filter(None, near)) for near in network.neighbours_in(ring)]
        return self._neighbours

    def _worker_orders(
        self, state: State, context: OrderContext
    ) -> Iterator[tuple[str, WorkerOrder]]:
        for service in state.services.values():
            yield from service.orders(state, context)
        for job in state.running_jobs:
            if policy_of(job.spec.runtime).plans_alone:
                yield from self._memoised_orders(state, job, context)
            else:
                for worker, plan in plans(state, job, job.workers, context.session_id):
                    yield worker.node, worker_order(state, job, worker, plan, context)

    def _memoised_orders(
        self, state: State, job: JobRecord, context: OrderContext
    ) -> Iterator[tuple[str, WorkerOrder]]:
        """The inputs named here are all that `worker_order` reads, and that can change."""
        resumed, shared = _resumed(job.spec), _shared_inputs(job, context)
        mark, policy = self._jobs.get(job.id, shared, object), policy_of(job.spec.runtime)
        alone = PlanContext(run_id(context.session_id, job.id), (), state)

        def order_for(worker: WorkerRecord) -> WorkerOrder:
            spec = resumed if worker.place.seat.attempt > 1 else job.spec
            plan = policy.plan(spec, PlacedWorker.of(state, worker), alone)
            return worker_order(state, job, worker, plan, context)

        for w in job.workers.values():
            if not w.status.gone:
                node, late_start = state.nodes[w.node], _late_start(job, w)
                asked = (w.seat, w.leaving, w.stop_within, w.answer, w.profiles)
                inputs = (mark, asked, w.status.loop is None, late_start, node.interface, node.term)
                yield w.node, self._workers.get(w.id, inputs, order_for, w)


def _shared_inputs(job: JobRecord, context: OrderContext) -> tuple[object, ...]:
    elastic = job.elastic
    of_loop = elastic and (
        elastic.directive,
        tuple(elastic.broken),
        elastic.interrupted_edit,
        checkpoints.must_resume(job, elastic),
    )
    return (context, job.outcome, job.awaits_saves_since is None, of_loop)


def _addresses(up: list[Node], peers: list[Peer]) -> tuple[str, ...]:
    addresses = {address for peer in peers for address in peer.addresses}
    if len(addresses) > _MOST_ADDRESSES:
        addresses = {node.address for node in up}
    return tuple(sorted(addresses)) if len(addresses) <= _MOST_ADDRESSES else ()


def _node_orders(workers: list[WorkerOrder], *others: Any) -> NodeOrders:
    return NodeOrders(tuple(sorted(workers, key=lambda order: order.id)), *others)


def _resumed(spec: JobSpec) -> JobSpec:
    return replace(spec, program=replace(spec.program, args=spec.program.args + spec.resume_args))


def plans(
    state: State, job: JobRecord, workers: Mapping[int, WorkerRecord], session_id: str
) -> list[tuple[WorkerRecord, Plan]]:
    placed = {id: PlacedWorker.of(state, worker) for id, worker in workers.items()}
    context = PlanContext(run_id(session_id, job.id), list(placed.values()), state)
    policy, spec, resumed = policy_of(job.spec.runtime), job.spec, _resumed(job.spec)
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
    # Only the first attempt's ranks start with a port.
    if not size or worker.place.seat.port or worker.status.pid:
        return {}
    others = [other for other in job.active_workers() if other is not worker]
    joins = any(other.holds for other in others)
    # Where none holds the state, the oldest is seated first, and so must start as rank 0.
    rank = max(worker.place.seat.rank, 1) if joins else sum(o.id < worker.id for o in others)
    rank = min(rank, size - 1)
    variables = {"RANK": str(rank), "WORLD_SIZE": str(size), FIRST_SIZE_VARIABLE: str(size)}
    return {**variables, JOINING_VARIABLE: "1"} if joins else variables


def _peer(node: Node) -> Peer:
    facts = attempts.facts_of(node)
    addresses = dict.fromkeys([node.address, *(each.address for each in facts.interfaces)])
    return Peer(
        facts.identity,
        tuple(addresses),
        facts.probe_port,
        node.unheard,
        node.late and not node.silent,
    )
