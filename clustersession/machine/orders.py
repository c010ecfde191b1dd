"""Each node's orders, which follow from the state."""

from dataclasses import replace

from clustersession.machine.state import Job, State, Worker
from clustersession.model.orders import Guidance, Label, NodeOrders, Probe, WorkerOrder
from clustersession.runtimes import Context, find_runtime


def orders_for_nodes(state: State, session_id: str) -> dict[str, NodeOrders]:
    job = state.current_job
    up = {name: n.facts for name, n in state.nodes.items() if n.facts and n.phase != "releasing"}
    addresses = tuple(sorted({facts.address for facts in up.values()}))
    workers: dict[str, list[WorkerOrder]] = {name: [] for name in up}
    for worker in state.workers.values():
        if job and not worker.status.gone:
            context = Context(f"{session_id}-{job.id}", f"{up[worker.node].folder}/w{worker.id}")
            workers[worker.node].append(_worker_order(job, worker, context, addresses))
    probes = tuple(
        Probe(node.silence.probe, node.facts.address, node.facts.probe_port)
        for node in state.nodes.values()
        if node.silence and node.facts
    )
    return {
        name: NodeOrders(tuple(orders), state.nodes[name].used_ports, probes)
        for name, orders in workers.items()
    }


def _worker_order(
    job: Job, worker: Worker, context: Context, addresses: tuple[str, ...]
) -> WorkerOrder:
    program, first = job.spec.program, worker.place.seat
    if first.attempt > 1:
        program = replace(program, args=program.args + job.spec.resume_args)
    guidance = None
    if job.elastic and worker.loop:
        guidance = Guidance(
            job.elastic.directive,
            worker.seat,
            tuple(job.elastic.broken),
            addresses,
            leave=worker.leaving is not None,
            trained=job.elastic.trained,
        )
    return WorkerOrder(
        worker.id,
        Label(job.id, first.attempt, first.rank),
        program,
        find_runtime(job.spec.runtime).environment(job.spec, worker.place, context),
        worker.place.local_rank,
        worker.place.threads,
        worker.stop_within,
        guidance,
    )
