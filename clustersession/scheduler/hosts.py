"""Sets aside a host that keeps failing, where another can take its place."""

from clustersession.model.snapshot import Diagnosis
from clustersession.scheduler.state import Drain, Node, State
from clustersession.scheduler.turn import Turn

STRIKES = 3
_WEIGHTS = {"gpu_fault": STRIKES, "node_lost": 1, "segfault": 1, "killed": 1, "hang": 1}


def can_replace(state: State, cause: Diagnosis) -> bool:
    node = state.nodes.get(cause.node or "")
    if node is None or node.allocation is None or state.spec.is_local:
        return False
    spare = state.capacity is None or state.capacity.nodes - len(state.set_aside) > state.wanted
    return spare and state.spec.auto_replace and node.allocation.host not in state.set_aside


def strike(turn: Turn, cause: Diagnosis) -> None:
    state, node = turn.state, turn.state.nodes.get(cause.node or "")
    if node is None or node.allocation is None or cause.kind not in _WEIGHTS:
        return
    host, is_fault = node.allocation.host, cause.kind == "gpu_fault"
    count = state.strikes[host] = state.strikes.get(host, 0) + _WEIGHTS[cause.kind]
    # What fails on other hosts nearly as often is the program, or the site.
    elsewhere = max((n for other, n in state.strikes.items() if other != host), default=0)
    if (is_fault or count >= 2 * elsewhere + STRIKES) and can_replace(state, cause):
        _set_aside(turn, node, host, "a GPU is faulty" if is_fault else f"it failed {count} times")
        if not is_fault:
            state.suspect_hosts.append(host)


def take_back_one(turn: Turn) -> bool:
    """No other host can be had, and one that fails often is better than none."""
    state = turn.state
    if not state.suspect_hosts:
        return False
    state.set_aside.remove(host := state.suspect_hosts.pop(0))
    state.strikes[host] = 0
    turn.note("host_taken_back", f"{host} is used again, since no other host can take its place.")
    return True


def _set_aside(turn: Turn, node: Node, host: str, why: str) -> None:
    turn.state.set_aside.append(host)
    message = f"{host} is set aside, since {why}."
    turn.note("host_set_aside", message, node.name)
    if node.phase == "ready":
        node.drain, turn.wake_at = Drain("release", turn.now), turn.now
