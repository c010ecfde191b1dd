"""One attempt's process group and store, as one rank has them."""

import itertools
import json
import re
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from clustersession.elastic import checked_collectives, nccl, sockets, torch_private, waiting
from clustersession.elastic.abort_notice import AbortNotice
from clustersession.model.orders import Seat
from clustersession.protocol import codec
from clustersession.rank import signatures

T = TypeVar("T")
_TRANSPORT_ERROR = re.compile(r"gloo[/\\](transport|common)|Gloo connect|NCCL (error|communicator)")
_MESH_SECONDS = 5.0


class AttemptAborted(RuntimeError):
    """The attempt lost a rank, so its process group is of no further use."""


def is_transport_error(error: BaseException) -> bool:
    if isinstance(error, dist.DistError | AttemptAborted):
        return True
    return isinstance(error, RuntimeError) and bool(_TRANSPORT_ERROR.search(str(error)))


class Group:
    """Its `control` group carries our own messages, always over gloo. On CPUs that is the default
    group. Beside NCCL it is a second one, so that a vote cannot pair with a script's collective.
    """

    def __init__(
        self, seat: Seat, open_store: Callable[["Group"], dist.Store], timeout: timedelta
    ) -> None:
        self.seat = seat
        self.aborted = self.connected = False
        self.closed = threading.Event()
        self.device = torch.device("cpu")
        self.control: Any = None
        self.communicators: nccl.Communicators | None = None
        self.before_closing: list[Callable[[bool], None]] = []  # each is told if it is orderly
        self.serve_other_ranks: Callable[[], None] = lambda: None  # for the last sharded model
        self._open_store, self._timeout = open_store, timeout
        self._store: dist.Store | None = None
        self._sockets_before = sockets.open_sockets()
        self._sockets: sockets.Sockets | None = None
        self._excepthook = sys.excepthook
        self._round = 0
        self._asked = False

    @property
    def uses_nccl(self) -> bool:
        return self.communicators is not None

    @property
    def longest_start(self) -> float:
        """For a peer that never connects, gloo waits five times its deadline."""
        return 5 * self._mesh_seconds

    @property
    def _mesh_seconds(self) -> float:
        return _MESH_SECONDS + self.seat.world_size / 10

    @property
    def store(self) -> dist.Store:
        if self._store is None:
            self._store = self._open_store(self)
        return self._store

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, which the caller must not change. It goes through the store, so it
        needs no process group.

        Rank 0 reads them all, and tells the others each distinct one once. So where most are equal,
        the cost for all ranks together grows with their number, and not with its square.
        """
        self._round, self._asked = self._round + 1, False
        own, whole = codec.to_json(value, []), f"exchange/{self._round}"
        if self.seat.rank == 0:
            texts = [own, *self._read([f"{whole}/{r}" for r in range(1, self.seat.world_size)])]
            numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
            runs = [(numbers[text], len(list(same))) for text, same in itertools.groupby(texts)]
            self._write(whole, json.dumps([distinct := list(numbers), runs]))
        else:
            self._write(f"{whole}/{self.seat.rank}", own)
            distinct, runs = json.loads(*self._read([whole]))
        values = [codec.decode(type(value), json.loads(text)) for text in distinct]
        return list(itertools.chain.from_iterable([values[n]] * count for n, count in runs))

    def _write(self, key: str, text: str) -> None:
        """It is signed, since a directive can hold an edit's code."""
        signed: Any = signatures.signed(text.encode(), self._purpose(key))
        self.store.set(key, signed)

    def _read(self, keys: list[str]) -> list[str]:
        found = zip(keys, self.store.multi_get(keys) if keys else (), strict=True)
        return [str(signatures.verified(data, self._purpose(key)), "utf-8") for key, data in found]

    def _purpose(self, key: str) -> str:
        return f"{key} of attempt {self.seat.attempt} at port {self.seat.port}"

    def connect(self, device: torch.device) -> None:
        """Call it after an exchange. A death in gloo's own start cannot be interrupted, so that
        start comes only when all ranks are known to be there, and has a short deadline.
        """
        uses_nccl, self.device = nccl.serves(device), device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        deadline = timedelta(seconds=self._mesh_seconds)
        self.communicators = nccl.Communicators(device) if uses_nccl else None
        dist.init_process_group(
            nccl.BACKEND if uses_nccl else "gloo",
            store=self.store,
            rank=self.seat.rank,
            world_size=self.seat.world_size,
            timeout=deadline,
        )
        world: Any = dist.group.WORLD
        self.control = dist.new_group(backend="gloo", timeout=deadline) if uses_nccl else world
        self._sockets = sockets.open_sockets() - self._sockets_before
        for group in {world, self.control}:
            torch_private.set_timeout(group, self._timeout)
        self.store.set_timeout(self._timeout)
        self.connected = True
        self.check()
        if self.communicators:
            self.communicators.notice = AbortNotice(self.store, self.flag("aborted"), self._timeout)
            self.communicators.create(world, self.check)

    def new_group(self, partition: Sequence[Sequence[int]], backend: str | None = None) -> Any:
        """Makes one for each list of ranks, and returns this rank's. Call it after an exchange."""
        own: Any = None
        before = sockets.open_sockets()
        self.connected = False
        try:
            for ranks in partition:
                made = dist.new_group(ranks, timedelta(seconds=self._mesh_seconds), backend)
                own = made if self.seat.rank in ranks else own
        finally:
            self._sockets = (self._sockets or set()) | (sockets.open_sockets() - before)
            self.connected = True
        torch_private.set_timeout(own, self._timeout)
        self.check()
        if self.communicators:
            self.communicators.create(own, self.check)
        return own

    def check_collectives(self) -> None:
        """Have this thread's collectives raise if they were aborted."""
        if self.uses_nccl and dist.group.WORLD is not None:
            checked_collectives.start(dist.group.WORLD, self)

    def meets_at(self, step: int) -> bool:
        """Ask for all ranks to meet, and say whether they do so at this boundary.

        The last rank to ask names the next boundary. No rank can get past the step in between
        without that one, so all of them read it in time, and steps cost nothing until then.
        """
        place = f"meeting/{self._round}"
        if not self._asked:
            self._asked = True
            self.store.set(self._flag_of(self.seat.rank, place), "")
            # Anybody could add to the count. It only spares all but the last rank the check.
            is_last = self.store.add(self.flag(place), 1) >= self.seat.world_size
            if is_last and self.store.check(self._flags(place)):
                self.store.set(self.flag(f"{place}/at/{step + 1}"), "")
        return self.store.check([self.flag(f"{place}/at/{step}")])

    def all_arrive(self, place: str, seconds: float, store: dist.Store | None = None) -> bool:
        """Whether all ranks get to this place in time. Another thread brings its own `store`."""
        deadline, store = time.monotonic() + seconds, store or self.store
        flags = self._flags(f"{place}/{self._round}")
        store.set(flags[self.seat.rank], "")
        while not (arrived := store.check(flags)) and time.monotonic() < deadline:
            time.sleep(0.002)
        return arrived

    def flag(self, name: str) -> str:
        """A key in the store that says something by being there. No stranger can work it out."""
        return signatures.signed(b"", self._purpose(f"flag {name}")).hex()

    def _flag_of(self, rank: int, place: str) -> str:
        return self.flag(f"{place}/rank/{rank}")

    def _flags(self, place: str) -> list[str]:
        return [self._flag_of(rank, place) for rank in range(self.seat.world_size)]

    def barrier(self) -> None:
        """Returns once every rank is here, and has no collective in flight."""
        if self.uses_nccl:
            self.confirm()
        else:
            self.add_up(torch.zeros(1, device="cpu"))

    def confirm(self) -> None:
        """Raise unless every collective so far was whole. All ranks must call it together.

        Gloo raises by itself. With NCCL, a rank that was not aborted can still have received an
        aborted neighbour's partial sums. So the ranks vote: each waits for its GPU, and enters a
        barrier only if it has not begun to abort by then.
        """
        if self.uses_nccl:
            self.finish_collectives()
            waiting.for_collectives([self.control.barrier()], self.check, self.control)

    def confirm_alone(self) -> None:
        """Raise unless this rank's own collectives were whole. The others need not call it."""
        self.finish_collectives()
        notice = self.communicators and self.communicators.notice
        if notice and notice.is_posted():
            raise AttemptAborted("Another rank aborted a collective, so its result is not whole.")

    def finish_collectives(self) -> None:
        """Wait for this rank's GPU, and raise if one of its own collectives was aborted."""
        if self.communicators:
            nccl.synchronize(self.device)
            self.check()
            if self.communicators.have_failed():
                raise AttemptAborted(f"NCCL reported an error in attempt {self.seat.attempt}.")

    def add_up(self, on_cpu: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        work = dist.all_reduce(on_cpu, op, group=self.control, async_op=True)
        waiting.for_collectives([work], self.check, self.control)

    def check(self) -> None:
        if self.aborted:
            raise AttemptAborted(f"Attempt {self.seat.attempt} lost a rank.")

    def explains(self, error: BaseException | None) -> bool:
        """Whether this is a failure of communication, and not of the script."""
        if error is None:
            return False
        if is_transport_error(error) or (self.aborted and isinstance(error, RuntimeError)):
            return True
        return self.explains(error.__cause__)

    def abort(self, peers: Collection[str] | None = None) -> None:
        """Make every wait on this group fail, here and on its other ranks. Safe from any thread."""
        self.aborted = True  # before the abort itself, which `confirm` relies on
        if self._sockets is not None:
            sockets.cut(self._sockets, peers)
        else:
            sockets.cut(sockets.open_sockets() - self._sockets_before, peers)
        if self.communicators and not self.closed.is_set():
            self.communicators.abort()

    def close(self, orderly: bool = False, in_background: bool = False) -> None:
        """An `orderly` end lets NCCL finish its sends, but waits for ever if a peer has died."""
        while self.before_closing:
            self.before_closing.pop()(orderly and not self.aborted)
        checked_collectives.stop()
        if self.communicators and (self.aborted or not orderly):
            self.communicators.close()
        self.control = None  # first, so that `forget_groups` drops the last reference
        torch_private.forget_groups(in_background and not self.uses_nccl)
        self._store, self.connected = None, False
        if getattr(sys.excepthook, "__module__", "").startswith("torch.distributed"):
            sys.excepthook = self._excepthook  # or each attempt would add another "[rank0]:"
        self.closed.set()
