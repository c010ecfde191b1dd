"""Kills and replaces random nodes, for a person who wants to see their job survive it."""

import random

from clustersession.scheduler import nodes
from clustersession.scheduler.state import Node, State
from clustersession.scheduler.turn import Turn


def reconcile(turn: Turn) -> None:
    state, chaos = turn.state, turn.state.chaos
    if chaos is None or state.stopping or not turn.passed(chaos.next_at):
        return
    wish = chaos.wish
    chaos.next_at = turn.now + wish.every
    turn.passed(chaos.next_at)
    spared = {_last_holder(state), _head(state) if wish.spare_head else None}
    targets = [node for node in state.nodes.values() if _is_up(node) and node.name not in spared]
    if not targets:
        return
    node = random.Random(f"{wish.seed} {chaos.kills}").choice(targets)
    turn.note("kill", f"{node.name} was killed by chaos, and will be replaced.", node.name)
    nodes.release(turn, node, f"{node.name} was killed")
    chaos.kills += 1
    if chaos.kills == wish.count:
        state.chaos = None


def _is_up(node: Node) -> bool:
    return node.staying and node.phase != "requested"


def _head(state: State) -> str | None:
    """Ray's, or else rank 0's node, or else the one that would get either."""
    leaders = [state.ray.head, *(w for w in state.active_workers() if w.seat and w.seat.rank == 0)]
    oldest = next((node.name for node in state.nodes.values() if _is_up(node)), None)
    return next((worker.node for worker in leaders if worker), oldest)


def _last_holder(state: State) -> str | None:
    """Without a checkpoint, no job could survive the loss of its only copy of the state."""
    job, holders = (
        state.current_job,
        {worker.node for worker in state.active_workers() if worker.holds},
    )
    unsaved = job is not None and job.elastic is not None and job.elastic.saved is None
    return holders.pop() if unsaved and len(holders) == 1 else None
