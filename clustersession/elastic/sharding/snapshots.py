"""Keeps the state of a recent step in host memory: each rank's shard, and a copy on another node.

A snapshot is dropped only once every rank has its part of a newer one. So whichever node is lost,
and whenever, the survivors have all shards of one step.
"""

import math
import pickle
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from clustersession.elastic.group import Group
from clustersession.elastic.sharding import capacity, shards
from clustersession.elastic.sharding.redistribution import Messages
from clustersession.elastic.sharding.shards import StateShard
from clustersession.elastic.sharding.topology import Topology
from clustersession.rank import signatures

SHARE_OF_TIME = 0.04  # which leaves some of 5% for what is not timed
_TAG = 1


@dataclass(frozen=True, order=True)
class StateVersion:
    """Shards of one version belong together. The later of two is the greater."""

    call: int
    step: int
    edits: int
    stage: int
    evaluated: int
    serial: int  # grows with each snapshot, and each time that the live state is split anew
    shards: int


@dataclass
class MemorySnapshot:
    version: StateVersion
    shards: dict[int, StateShard] = field(default_factory=dict)  # only whole ones, by number


class MemorySnapshots:
    def __init__(self) -> None:
        self.kept: list[MemorySnapshot] = []  # from the oldest
        self._spares: dict[int, StateShard] = {}
        self._sender: threading.Thread | None = None
        self._failure: Exception | None = None
        self._next_at = 0.0
        self._seconds_per_byte = math.inf  # of the fastest exchange, as the others include waiting

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for it in self.kept for shard in it.shards.values())

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_at

    @property
    def is_sending(self) -> bool:
        """Raises what the background refresh has raised."""
        if self._sender and not self._sender.is_alive():
            self.finish()
        return self._sender is not None

    def refresh(
        self, group: Group, over: Any, topology: Topology, version: StateVersion, live: StateShard
    ) -> None:
        """Returns once it is whole on all ranks. It needs less memory than `begin_refresh`."""
        began = time.monotonic()
        self.kept.append(snapshot := MemorySnapshot(version))
        try:
            self._exchange(group, over, topology, live, snapshot)
            group.barrier()
            self.drop_older()
        finally:  # another rank may have passed the barrier, and dropped its older one
            number = live.place.number
            snapshot.shards[number] = live.on_host(self._spares.pop(number, None))
        self._spares.clear()
        capacity.return_freed_memory()
        self._spend(began, time.monotonic() - began)

    def adopt(
        self,
        group: Group,
        over: Any,
        topology: Topology,
        version: StateVersion,
        own: StateShard | None,
    ) -> None:
        """Like `refresh`, for a shard that is on the host already. A rank that leaves has none."""
        if own:
            self.kept.append(snapshot := MemorySnapshot(version, {own.place.number: own}))
            self._exchange(group, over, topology, own, snapshot)
        group.barrier()
        self.keep_only([version])

    def begin_refresh(
        self, group: Group, over: Any, topology: Topology, version: StateVersion, live: StateShard
    ) -> None:
        """Copies the shard now, and sends it in the background. Call `drop_older` afterwards."""
        began, number = time.monotonic(), live.place.number
        own = live.on_host(self._spares.pop(number, None))
        self.kept.append(snapshot := MemorySnapshot(version, {number: own}))
        # A GPU computes on while its host sends. CPUs have to do both.
        sending = self._seconds_per_byte * own.nbytes if group.device.type == "cpu" else 0.0
        self._spend(began, time.monotonic() - began + sending)

        def send() -> None:
            try:
                self._exchange(group, over, topology, own, snapshot)
            except Exception as error:
                self._failure = error.with_traceback(None)

        self._sender = threading.Thread(target=send, name="clustersession-snapshot", daemon=True)
        self._sender.start()

    def finish(self) -> None:
        """Wait for this rank's part of a background refresh."""
        if self._sender:
            self._sender.join()
        failure, self._sender, self._failure = self._failure, None, None
        if failure:
            raise failure

    def drop_older(self) -> None:
        """Once the newest is whole on all ranks. The next refresh reuses their memory."""
        while len(self.kept) > 1:
            self._spares = self.kept.pop(0).shards

    def keep_only(self, versions: Sequence[StateVersion]) -> None:
        self.kept = [snapshot for snapshot in self.kept if snapshot.version in versions]
        self._spares, self._seconds_per_byte = {}, math.inf

    def _spend(self, began: float, seconds: float) -> None:
        self._next_at = began + seconds / SHARE_OF_TIME

    def _exchange(
        self, group: Group, over: Any, topology: Topology, own: StateShard, into: MemorySnapshot
    ) -> None:
        began, rank = time.monotonic(), group.seat.rank
        receivers = [topology.backups[rank]] if rank in topology.backups else []
        senders = topology.backed_up_on(rank)
        messages = Messages(group, over, _TAG)
        descriptions = exchange_objects(messages, own.description, receivers, senders)
        copies = {}
        for sender, description in zip(senders, descriptions, strict=True):
            shards.check_same_dtensors(description, own.description)
            place = topology.places[sender]
            copies[sender] = shards.allocate(
                description, place, self._spares.pop(place.number, None)
            )
        common = own.description.dtensors
        for index, layout in enumerate(common):
            for receiver in receivers:
                messages.send(own.tensors[index], receiver)
            for sender, copy in copies.items():
                messages.receive(copy.tensors[index], sender)
            messages.pace(layout)
        # Of the other tensors, only those of the first shard are ever used.
        for receiver in receivers if own.place.number == 0 else ():
            for tensor in own.tensors[len(common) :]:
                messages.send(tensor, receiver)
        for sender, copy in copies.items():
            for tensor in copy.tensors[len(common) :] if copy.place.number == 0 else ():
                messages.receive(tensor, sender)
        messages.wait()
        into.shards.update({copy.place.number: copy for copy in copies.values()})
        seconds_per_byte = (time.monotonic() - began) / max(1, own.nbytes)
        self._seconds_per_byte = min(self._seconds_per_byte, seconds_per_byte)


def exchange_objects(
    messages: Messages, value: object, receivers: Sequence[int], senders: Sequence[int]
) -> list[Any]:
    """Send the value's signed pickle to each receiver, and return each sender's value."""
    data = bytearray(signatures.signed(pickle.dumps(value), "shards"))
    sizes = torch.zeros(len(senders), 1, dtype=torch.int64, device="cpu")
    for receiver in receivers:
        messages.send(torch.tensor([len(data)], device="cpu"), receiver)
    for sender, size in zip(senders, sizes, strict=True):
        messages.receive(size, sender)
    messages.wait()
    buffers = [bytearray(int(size)) for size in sizes]
    for receiver in receivers:
        messages.send(torch.frombuffer(data, dtype=torch.uint8), receiver)
    for sender, buffer in zip(senders, buffers, strict=True):
        messages.receive(torch.frombuffer(buffer, dtype=torch.uint8), sender)
    messages.wait()
    return [pickle.loads(signatures.verified(buffer, "shards")) for buffer in buffers]
