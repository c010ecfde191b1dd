"""One attempt's process group and store, as one rank has them."""

import json
import re
import sys
import threading
import time
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from clustersession.elastic import sockets, torch_private, waiting
from clustersession.model.orders import Seat
from clustersession.protocol import codec
from clustersession.rank import signatures

T = TypeVar("T")
_TRANSPORT_ERROR = re.compile(r"gloo[/\\](transport|common)|Gloo connect|NCCL (error|communicator)")
_MESH_SECONDS = 5.0


class Interrupted(RuntimeError):
    """The attempt lost a member."""


def is_transport_error(error: BaseException) -> bool:
    if isinstance(error, dist.DistError | Interrupted):
        return True
    return isinstance(error, RuntimeError) and bool(_TRANSPORT_ERROR.search(str(error)))


class Group:
    def __init__(
        self, seat: Seat, open_store: Callable[["Group"], dist.Store], patience: timedelta
    ) -> None:
        self.seat = seat
        self.severed = self.connected = False
        self.closed = threading.Event()
        self._open_store, self._patience = open_store, patience
        self._store: dist.Store | None = None
        self._before = sockets.open_sockets()
        self._sockets: sockets.Sockets | None = None
        self._excepthook = sys.excepthook
        self._nccl = False
        self._round = 0
        self._asked = False

    @property
    def store(self) -> dist.Store:
        if self._store is None:
            self._store = self._open_store(self)
        return self._store

    def exchange(self, value: T) -> list[T]:
        """Every rank's value. It goes through the store, so it needs no process group."""
        self._round, self._asked = self._round + 1, False
        keys = [f"exchange/{self._round}/{rank}" for rank in range(self.seat.world_size)]
        # It can hold an edit's code.
        places = [f"{key} of attempt {self.seat.attempt} at port {self.seat.port}" for key in keys]
        own: Any = signatures.signed(codec.to_line(value), places[self.seat.rank])
        self.store.set(keys[self.seat.rank], own)
        texts = map(signatures.verified, self.store.multi_get(keys), places)
        return [codec.decode(type(value), json.loads(text)) for text in texts]

    def connect(self, device: torch.device) -> None:
        """Call it after an exchange. A death in gloo's own start cannot be interrupted, so that
        start comes only when all ranks are known to be there, and has a short deadline.
        """
        self._nccl = device.type == "cuda"
        if self._nccl:
            torch.cuda.set_device(device)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if self._nccl else "gloo",
            store=self.store,
            rank=self.seat.rank,
            world_size=self.seat.world_size,
            timeout=timedelta(seconds=_MESH_SECONDS + self.seat.world_size / 10),
        )
        self._sockets = sockets.open_sockets() - self._before
        torch_private.set_timeout(self._patience)
        self.store.set_timeout(self._patience)
        self.connected = True
        self.check()

    def meets_at(self, step: int) -> bool:
        """Ask for all ranks to meet, and say whether they do so at this boundary.

        The last rank to ask names the next boundary. No rank can get past the step in between
        without that one, so all of them read it in time, and steps cost nothing until then.
        """
        place = f"meeting/{self._round}"
        if not self._asked:
            self._asked = True
            if self.store.add(f"{place}/asked", 1) == self.seat.world_size:
                self.store.set(place, str(step + 1))
        return self.store.check([place]) and int(self.store.get(place)) <= step

    def all_arrive(self, place: str, seconds: float) -> bool:
        deadline, key = time.monotonic() + seconds, f"{place}/{self._round}"
        arrived = self.store.add(key, 1)
        while arrived < self.seat.world_size and time.monotonic() < deadline:
            time.sleep(0.002)
            arrived = self.store.add(key, 0)
        return arrived == self.seat.world_size

    def barrier(self) -> None:
        self.add_up(torch.zeros(1, device="cpu"))  # where returning means finished

    def add_up(self, on_cpu: torch.Tensor) -> None:
        waiting.for_collectives([dist.all_reduce(on_cpu, async_op=True)], self.check)

    def check(self) -> None:
        if self.severed:
            raise Interrupted(f"Attempt {self.seat.attempt} lost a member.")

    def explains(self, error: BaseException | None) -> bool:
        """Whether this is a failure of communication, and not of the script."""
        if error is None:
            return False
        if is_transport_error(error) or (self.severed and isinstance(error, RuntimeError)):
            return True
        return self.explains(error.__cause__)

    def sever(self, peers: Collection[str] | None = None) -> None:
        """Make every wait on this group fail, here and on its other ranks. Safe from any thread."""
        first, self.severed = not self.severed, True
        if self._sockets is not None:
            sockets.cut(self._sockets, peers)
        else:
            sockets.cut(sockets.open_sockets() - self._before, peers)
        if self._nccl and first:
            torch_private.abort_nccl()

    def close(self) -> None:
        torch_private.forget_groups()
        self._store, self.connected = None, False
        if getattr(sys.excepthook, "__module__", "").startswith("torch.distributed"):
            sys.excepthook = self._excepthook  # or each attempt would add another "[rank0]:"
        self.closed.set()
