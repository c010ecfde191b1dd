"""Kills and replaces random nodes, for a person who wants to see their job survive it."""

import random

from clustersession.scheduler import nodes, sharding
from clustersession.scheduler.state import JobRecord, Node, State
from clustersession.scheduler.turn import Turn


def reconcile(turn: Turn) -> None:
    state, chaos = turn.state, turn.state.chaos
    if chaos is None or state.stopping or not turn.passed(chaos.next_at):
        return
    command = chaos.command
    chaos.next_at = turn.now + command.every
    turn.passed(chaos.next_at)
    spared = {
        *map(_last_holder, state.running_jobs),
        *(_heads(state) if command.spare_head else ()),
    }
    targets = [node for node in state.nodes.values() if _is_up(node) and node.name not in spared]
    if not targets or any(map(sharding.is_unprotected, state.running_jobs)):
        return
    node = random.Random(f"{command.seed} {chaos.kills}").choice(targets)
    turn.note("kill", f"{node.name} was killed by chaos, and will be replaced.", node.name)
    nodes.release(turn, node, f"{node.name} was killed")
    chaos.kills += 1
    if chaos.kills == command.count:
        state.chaos = None


def _is_up(node: Node) -> bool:
    return node.staying and node.phase != "requested" and not node.spare


def _heads(state: State) -> list[str]:
    """A service's leader, or else each rank 0's node, or else the node that would become either."""
    leaders = [service.leader for service in state.services.values() if service.leader]
    workers = (worker for job in state.running_jobs for worker in job.active_workers())
    first_ranks = [w.node for w in workers if w.seat and w.seat.rank == 0]
    return leaders[:1] or first_ranks or [n.name for n in state.nodes.values() if _is_up(n)][:1]


def _last_holder(job: JobRecord) -> str | None:
    """Without a checkpoint, no job could survive the loss of its only copy of the state."""
    holders = {worker.node for worker in job.active_workers() if worker.holds}
    unsaved = job.elastic is not None and job.elastic.saved is None
    return holders.pop() if unsaved and len(holders) == 1 else None
