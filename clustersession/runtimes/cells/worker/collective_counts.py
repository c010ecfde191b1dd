"""Counts what a rank has begun in each process group, to show when ranks are out of step."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from clustersession.elastic import torch_private

# These involve only some of a group's ranks, and each adds this to `sent`.
_PAIRWISE = {"send": 1, "recv": -1, "recv_anysource": -1, "monitored_barrier": 0}


class CollectiveCounts:
    def __init__(self) -> None:
        self.sent = 0
        self._counters: dict[str, Callable[[], int]] = {}
        self._pairwise: Counter[str] = Counter()
        self._inside = 0
        for method, sent in _PAIRWISE.items():
            setattr(
                dist.ProcessGroup, method, self._counted(getattr(dist.ProcessGroup, method), sent)
            )

    def collectives(self) -> dict[str, int]:
        """Any thread may ask. Empty during a send or a receive, which would be counted too."""
        groups, before = torch_private.groups_by_name(), self._inside
        counts = {n: self._operations(n, group) - self._pairwise[n] for n, group in groups.items()}
        return {} if before or self._inside else counts

    def clear(self) -> None:
        self.sent, self._counters, self._pairwise = 0, {}, Counter()

    def _operations(self, name: str, group: Any) -> int:
        if name not in self._counters:
            self._counters[name] = torch_private.operation_counter(group)
        return self._counters[name]()

    def _counted(self, method: Callable[..., Any], sent: int) -> Callable[..., Any]:
        @functools.wraps(method)
        def counted(group: Any, *args: Any, **keywords: Any) -> Any:
            name = torch_private.name_of(group)
            if name is None:
                return method(group, *args, **keywords)
            self._inside += 1
            before = self._operations(name, group)
            try:
                return method(group, *args, **keywords)
            finally:
                self.sent += sent
                self._pairwise[name] += self._operations(name, group) - before
                self._inside -= 1

        return counted
