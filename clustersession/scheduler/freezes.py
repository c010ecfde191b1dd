"""An elastic job goes on without a node whose host answers, and whose processes all stand still.

The node may only be short of memory, and it may hold results. So just its ranks are given up. It
gets new ones if it thaws, and is evicted like any silent node if it does not.
"""

from clustersession.model.snapshot import Diagnosis
from clustersession.scheduler import attempts, elastic_failures, network
from clustersession.scheduler.state import JobRecord, Node, State
from clustersession.scheduler.turn import Turn

_ADVICE = "It may be paused, or short of memory. It joins again if it thaws within a minute."


def suspects(state: State) -> network.Ring:
    """The part of the ring that the controller does not hear, and that a peer has found frozen."""
    found = {identity for node in state.nodes.values() for identity in node.frozen_peers}
    if not found:
        return {}
    return network.ring_of(state, lambda n: n.unheard and attempts.facts_of(n).identity in found)


def drop_ranks(turn: Turn, ring: network.Ring) -> None:
    for name, peers in ring.items():
        node, job = turn.state.nodes[name], turn.state.job_on(name)
        if job and _is_frozen(node, peers) and _loses_no_work(turn.state, job):
            _go_on_without(turn, job, node)


def _is_frozen(node: Node, peers: list[Node]) -> bool:
    identity, watchers = attempts.facts_of(node).identity, [p for p in peers if not p.unheard]
    is_confirmed = bool(watchers) and all(identity in peer.frozen_peers for peer in watchers)
    return is_confirmed and 2 * len(watchers) >= len(peers)


def _loses_no_work(state: State, job: JobRecord) -> bool:
    """The end of a script, such as saving the model, would have to be run again."""
    workers = job.active_workers()
    if job.outcome or any(w.holds_shard or w.phase == "outside" for w in workers):
        return False
    return any(w.holds and w.leaving is None and not state.nodes[w.node].unheard for w in workers)


def _go_on_without(turn: Turn, job: JobRecord, node: Node) -> None:
    """It counts as a restart, since the job itself may have filled the node's memory."""
    own = [worker for worker in job.active_workers() if worker.node == node.name]
    ranks = [worker.seat.rank for worker in own if worker.seat]
    if not (job.elastic and ranks):
        return
    summary = f"{node.name} is frozen: its host answers, and none of its processes does."
    cause = Diagnosis("hang", min(ranks), node.name, summary, advice=_ADVICE)
    if attempts.may_restart(turn, job, cause):
        attempts.charge(turn, job, cause)
        for worker in own:
            elastic_failures.drop(job.elastic, worker)
        # A cell worker would otherwise run its cell a second time, on the same variables.
        if service := turn.state.services.get(job.spec.runtime):
            service.lose_node(turn, node, f"{node.name} was frozen")
