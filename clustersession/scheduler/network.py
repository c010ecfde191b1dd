"""Who can reach whom: which address each node uses, and which node has to go in a partition."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

from clustersession.scheduler import attempts
from clustersession.scheduler.elastic_failures import break_attempts
from clustersession.scheduler.state import JobRecord, Node, State
from clustersession.scheduler.turn import Turn

NEIGHBOURS = 4  # on each side, so that probing costs a node the same in a session of any size
SETTLE_SECONDS = 1.5  # for all the cuts of one fault to be reported
ONE_SIDED_SECONDS = 6.0  # a node that does not report its side may be dead, and not yet silent

T = TypeVar("T")
Ring = dict[str, list[Node]]


def nodes_up(state: State) -> list[Node]:
    """Those whose agent is up, in the order of the ring."""
    return [node for node in state.nodes.values() if node.facts and node.phase != "releasing"]


def neighbours_in(ring: list[T]) -> Iterator[list[T]]:
    return (_neighbours(ring, place) for place in range(len(ring)))


def ring_of(state: State, chosen: Callable[[Node], object] = bool) -> Ring:
    """For each chosen node whose agent is up, the nodes that it probes. They probe it in turn."""
    up = nodes_up(state)
    return {node.name: _neighbours(up, place) for place, node in enumerate(up) if chosen(node)}


def doubted(state: State) -> Ring:
    """The part of the ring whose nodes some probe has failed to reach."""
    missed = {identity for node in state.nodes.values() for identity in node.misses}
    return ring_of(state, lambda node: attempts.facts_of(node).identity in missed) if missed else {}


def _neighbours(ring: list[T], place: int) -> list[T]:
    if len(ring) <= 2 * NEIGHBOURS:
        return ring[:place] + ring[place + 1 :]
    near = range(place - NEIGHBOURS, place + NEIGHBOURS + 1)
    return [ring[other % len(ring)] for other in near if other != place]


def is_probed(node: Node) -> bool:
    """An address that the provider vouches for is doubted only while its node is not heard."""
    return node.unheard or not (node.allocation and node.allocation.address)


def is_checked(node: Node, ring: Ring) -> bool:
    """Whether it and its neighbours have reached each other at the addresses that ranks get."""
    peers = (peer for peer in ring[node.name] if not peer.silent)
    return all(_confirms(node, peer) and _confirms(peer, node) for peer in peers)


def is_cut(watcher: Node, target: Node) -> bool:
    results = _results(watcher, target)
    return bool(results) and not any(results.values())


def choose_interfaces(turn: Turn, ring: Ring) -> None:
    """A node keeps its interface while that works, and otherwise takes the best one that does."""
    for name, peers in ring.items():
        node = turn.state.nodes[name]
        outcomes = [peer for peer in peers if not peer.unheard and not is_cut(peer, node)]
        failing = [(p, a) for p in outcomes for a, ok in _results(p, node).items() if not ok]
        failed = {address for _, address in failing}
        working = [i for i in attempts.facts_of(node).interfaces if i.address not in failed]
        if node.interface and node.interface.address in failed and working:
            victims = {peer.name for peer, address in failing if address == node.interface.address}
            message = (
                f"{name} uses {working[0].name} ({working[0].address}), since {min(victims)} "
                f"cannot reach it on {node.interface.name} ({node.interface.address})."
            )
            turn.note("network", message, name)
            node.interface = working[0]
            _interrupt_job(turn, name, victims)


def evictions(turn: Turn, ring: Ring) -> list[tuple[Node, str]]:
    """The nodes to evict now, each with the reason."""
    state = turn.state
    jobs = state.running_jobs if ring else ()
    spared = {name for job in jobs for name in _only_copy_out_of_sight(state, job)}
    cuts: set[tuple[str, str]] = set()
    lost = []
    for name, peers in ring.items():
        node, watchers = state.nodes[name], [peer for peer in peers if not peer.unheard]
        blind = [peer for peer in watchers if is_cut(peer, node) and name not in spared]
        # Where most nodes are late, the fault may be a short one of the few that are heard.
        is_absent = node.silent or (node.late and 2 * len(watchers) >= len(peers))
        if is_absent and blind and len(blind) == len(watchers):
            lost.append((node, "neither the controller nor any other node can reach it"))
        elif is_probed(node):
            cuts |= {(min(name, peer.name), max(name, peer.name)) for peer in blind}
    if not cuts:
        state.cut_since = None
    elif state.cut_since is None:
        state.cut_since = turn.now
    if lost or state.cut_since is None:
        return lost
    pairs = ((state.nodes[one], state.nodes[other]) for one, other in cuts)
    is_known = all(a.silent or b.silent or (is_cut(a, b) and is_cut(b, a)) for a, b in pairs)
    if not turn.passed(state.cut_since + (SETTLE_SECONDS if is_known else ONE_SIDED_SECONDS)):
        return []
    return [_least_connected(state, cuts)]


def _results(watcher: Node, target: Node) -> dict[str, bool]:
    return watcher.reach.get(attempts.facts_of(target).identity, {})


def _confirms(watcher: Node, target: Node) -> bool:
    return not is_probed(target) or _results(watcher, target).get(target.address, False)


def _only_copy_out_of_sight(state: State, job: JobRecord) -> set[str]:
    """If the whole job is silent it may be training on, and evicting it would start a second."""
    workers = job.active_workers()
    is_broken = any(worker.failed_at is not None for worker in workers)  # then it is not training
    members = {w.node for w in workers if w.holds}
    members = members or {w.node for w in workers if w.alive and not is_broken}
    return members if all(state.nodes[name].unheard for name in members) else set()


def _least_connected(state: State, cuts: set[tuple[str, str]]) -> tuple[Node, str]:
    count = Counter(name for cut in cuts for name in cut)
    at_work: set[str] = set()
    for workers in (job.active_workers() for job in state.running_jobs):
        at_work |= {w.node for w in workers if w.holds} or {w.node for w in workers}
    newest_first = [node for node in reversed(state.nodes.values()) if node.name in count]
    node = max(newest_first, key=lambda n: (n.silent, n.name not in at_work, count[n.name]))
    others = sorted({name for cut in cuts if node.name in cut for name in cut} - {node.name})
    tried = ", ".join(interface.address for interface in attempts.facts_of(node).interfaces)
    return node, f"it ({tried}) and {', '.join(others)} cannot reach each other over TCP"


def _interrupt_job(turn: Turn, node: str, victims: set[str]) -> None:
    """Ranks that talk over a network that has failed would wait for ever."""
    job = turn.state.job_on(node)
    workers = job.active_workers() if job else []
    members = {worker.node for worker in workers if worker.attempts}
    if job and not job.outcome and node in members and victims & members:
        attempts.disturb(turn, job, f"{node}'s network failed")
        if job.elastic:
            break_attempts(job.elastic, [job.attempt])
        else:
            attempts.stop(workers, job.spec.grace)
