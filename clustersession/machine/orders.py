"""Each node's orders, which follow from the state."""

from dataclasses import replace

from clustersession.machine import attempts, cells, network
from clustersession.machine.state import Job, Node, State, Worker
from clustersession.model.cells import CELLS_JOB
from clustersession.model.checkpoint_names import run_id
from clustersession.model.orders import Guidance, Label, NodeOrders, Peer, WorkerOrder
from clustersession.runtimes import Context, find_runtime


def orders_for_nodes(state: State, session_id: str) -> dict[str, NodeOrders]:
    job, ring = state.current_job, network.ring_of(state)
    up = {name: state.nodes[name] for name in ring}
    addresses = tuple(sorted({a for node in up.values() for a in _peer(node).addresses}))
    workers: dict[str, list[WorkerOrder]] = {name: [] for name in up}
    service = cells.as_job(state)
    everyone = [
        *((service, worker) for worker in state.cells.workers.values()),
        *((job, worker) for worker in state.workers.values() if job),
    ]
    for owner, worker in sorted(everyone, key=lambda pair: pair[1].id):
        if not worker.status.gone:
            node = up[worker.node]
            scratch = f"{attempts.facts_of(node).folder}/w{worker.id}"
            context = Context(run_id(session_id, owner.id), scratch)
            workers[node.name].append(_worker_order(owner, worker, node, context, addresses))
    return {
        name: NodeOrders(
            tuple(orders),
            up[name].used_ports,
            tuple(_peer(peer) for peer in ring[name] if network.is_probed(peer)),
        )
        for name, orders in workers.items()
    }


def _peer(node: Node) -> Peer:
    facts = attempts.facts_of(node)
    addresses = dict.fromkeys([node.address, *(each.address for each in facts.interfaces)])
    return Peer(facts.identity, tuple(addresses), facts.probe_port, suspect=node.silent)


def _worker_order(
    job: Job, worker: Worker, node: Node, context: Context, addresses: tuple[str, ...]
) -> WorkerOrder:
    program, first = job.spec.program, worker.place.seat
    if first.attempt > 1:
        program = replace(program, args=program.args + job.spec.resume_args)
    interface = node.interface.name if node.interface else ""
    guidance = None
    if job.elastic and worker.loop:
        guidance = Guidance(
            job.elastic.directive,
            worker.seat,
            tuple(job.elastic.broken),
            addresses,
            leave=worker.leaving is not None,
            trained=job.elastic.trained,
            interface=interface,
            interrupted_edit=job.elastic.interrupted_edit,
            save_at=node.term.ends_at - node.term.margin / 2 if node.term else None,
        )
    return WorkerOrder(
        worker.id,
        cells.label_of(worker) if job.id == CELLS_JOB else Label(job.id, first.attempt, first.rank),
        program,
        find_runtime(job.spec.runtime).environment(job.spec, worker.place, context),
        worker.place.local_rank,
        worker.place.threads,
        worker.stop_within,
        guidance,
        job.spec.signal,
        interface,
        inside=worker.inside,
    )
