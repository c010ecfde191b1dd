"""Ray's resources in use, and the demands that its nodes could not meet even if they were idle."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ray.core.generated.autoscaler_pb2 import NodeStatus

from clustersession.model.sizes import size_in_words
from clustersession.runtimes.ray.messages import RayUsage

Bundle = Mapping[str, float]
_MOST_UNMET = 5


def usage_of(cluster: Any) -> RayUsage:
    nodes = [node for node in cluster.node_states if node.status != NodeStatus.DEAD]
    sizes = [dict(node.total_resources) for node in nodes]
    total, free = Counter[str](), Counter[str]()
    for node in nodes:
        total.update(dict(node.total_resources))
        free.update(dict(node.available_resources))
    resources: dict[str, tuple[float, float]] = {
        name: (round(amount - free[name], 4), amount)
        for name, amount in sorted(total.items())
        if _is_plain(name)
    }
    single, groups = cluster.pending_resource_requests, cluster.pending_gang_resource_requests
    demands = [[dict(each.request.resources_bundle)] for each in single]
    demands += ([dict(each.resources_bundle) for each in group.requests] for group in groups)
    unmet = (_in_words(bundles) for bundles in demands if not fits(bundles, sizes))
    waiting = sum(each.count for each in single) + len(groups)
    return RayUsage(resources, waiting, tuple(dict.fromkeys(unmet))[:_MOST_UNMET])


def fits(bundles: Sequence[Bundle], nodes: Sequence[Bundle]) -> bool:
    """False only where it is certain: no room for all the bundles of one size, or in sum."""
    plain = [{name: n for name, n in each.items() if n and _is_plain(name)} for each in bundles]
    for bundle in filter(None, plain):
        room = (
            min((node.get(name, 0) + 1e-6) // n for name, n in bundle.items()) for node in nodes
        )
        if sum(room) < plain.count(bundle):
            return False
    return all(
        sum(each.get(name, 0) for each in plain) <= sum(node.get(name, 0) for node in nodes) + 1e-6
        for name in set[str]().union(*plain)
    )


def _is_plain(name: str) -> bool:
    return not name.startswith(("node:", "bundle")) and "_group_" not in name


def _in_words(bundles: Sequence[Bundle]) -> str:
    def amount(name: str, number: float) -> str:
        return f"{size_in_words(number) if name.endswith('memory') else f'{number:g}'} {name}"

    each = Counter(" and ".join(amount(*pair) for pair in sorted(b.items())) for b in bundles if b)
    return ", with ".join(f"{n} times {text}" if n > 1 else text for text, n in each.items())
