"""What the ranks' exchange at a regroup costs, by their number. One process plays them all."""

import contextlib
import time

import torch.distributed as dist

from clustersession.elastic.group import Group
from clustersession.elastic.joining import RankSummary
from clustersession.elastic.state import Position
from clustersession.model.orders import Directive, Seat
from tests.benchmarks.local import verdict


class CountingStore:
    """A rank that would have to wait is told so, and tries again later."""

    def __init__(self):
        self._store, self.bytes_read = dist.HashStore(), 0
        self.set = self._store.set

    def multi_get(self, keys):
        if not self._store.check(keys):
            raise BlockingIOError
        found = self._store.multi_get(keys)
        self.bytes_read += sum(map(len, found))
        return found


def cost_of_an_exchange(ranks):
    """The bytes that all ranks read from the store, and their CPU seconds. The last one is new."""
    store = CountingStore()

    def exchange(rank):
        position = Position(step=100) if rank < ranks - 1 else None
        summary = RankSummary(1, "job", "setup", position, bool(position), Directive(), 0)
        return Group(Seat(2, rank, ranks, "", 1), lambda _: store, None).exchange(summary)

    for rank in range(1, ranks):
        with contextlib.suppress(BlockingIOError):
            exchange(rank)
    began = time.process_time()
    for rank in range(ranks):
        found = exchange(rank)
        assert (len(found), found[0].position.step, found[-1].position) == (ranks, 100, None)
    return store.bytes_read, time.process_time() - began


def exchanges():
    costs = {ranks: cost_of_an_exchange(ranks) for ranks in (100, 1000, 10_000)}
    for ranks, (size, seconds) in costs.items():
        print(f"{ranks} ranks: {size / ranks:.0f} bytes and {1000 * seconds / ranks:.2f} ms a rank")
    growth = costs[10_000][0] / costs[100][0]
    verdict(f"100 times the ranks read {growth:.0f} times as much from the store", growth < 105)


BENCHMARKS = (exchanges,)
