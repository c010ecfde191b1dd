"""Who gives this process its seats: a session's agent, or else torchrun's variables."""

import atexit
import os
import secrets
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn

from clustersession.elastic.group import Group, Interrupted
from clustersession.model.debug import log_and_ignore
from clustersession.model.orders import LoopOrder, Seat
from clustersession.model.status import LoopStatus
from clustersession.protocol import frames
from clustersession.protocol.rank import OURS_VARIABLE
from clustersession.rank import channel
from clustersession.rank.reporting import reporter
from clustersession.rank.stores import host_store, wait_for_store

STUCK_SECONDS = 10.0
_STORE_SECONDS = 3600.0  # rank 0 may still be loading its data
_PATIENCE = timedelta(days=20)  # with a busy peer; a dead one is the controller's to notice
_COMMUNICATING = ("torch.distributed", "torch.nn.parallel", "torch.cuda", "clustersession.elastic")


class Supervisor:
    """Outside a session: one seat for ever, and a failed peer is an error like any other."""

    def __init__(self) -> None:
        self.loop_order = LoopOrder()
        self.status = LoopStatus("waiting")
        self.group: Group | None = None
        self.models: list[weakref.ref[nn.Module]] = []  # of each loop that it has entered
        self.on_dismissal: set[Callable[[], None]] = set()
        self._store: dist.Store | None = None
        atexit.register(self.close_group)

    @property
    def passes(self) -> int:
        return len(self.models)

    def for_training(self) -> "Supervisor":
        """The one that a loop runs under, from now on."""
        return self

    def job_identity(self) -> str:
        run = os.environ.get("TORCHELASTIC_RUN_ID")
        if run == "none":  # torchrun's default; its own process is the same for all restarts
            return f"torchrun-{os.getppid()}"
        return run or secrets.token_hex(5)

    def announce(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)

    def warn(self, message: str) -> None:
        if self.status.rank == 0:
            print(f"clustersession: {message}", file=sys.stderr, flush=True)
            self.announce(warning=message)

    def wait(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """For the loop_order to change so that the condition holds."""
        return bool(condition())

    def take_seat(self, seconds: float) -> Group | None:
        """The next attempt's group, or None if there is none yet or this process must leave."""
        if self._store is None and "RANK" in os.environ and "MASTER_ADDR" in os.environ:
            self._store, rank, world_size = next(dist.rendezvous("env://"))
        elif self._store is None:
            self._store, rank, world_size = dist.HashStore(), 0, 1
        else:
            rank, world_size = self.status.rank, self.status.world_size
        seat = Seat(self.status.attempt + 1, rank, world_size, "", 0)
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"clustersession/{restarts}/{seat.attempt}", self._store)
        self.group = Group(seat, lambda _: store, timedelta(minutes=30))
        return self.group

    def call_regroup(self, group: Group) -> None:
        """Get the other ranks out of their step, and into the next attempt."""
        group.store.set("regroup", "")
        group.sever()

    def can_regroup(self, group: Group) -> bool:
        try:
            return group.store.check(["regroup"])
        except dist.DistError:
            return False

    def sever(self, group: Group) -> None:
        group.sever()

    def close_group(self) -> None:
        group, self.group = self.group, None
        if group:
            group.close()


class SessionSupervisor(Supervisor):
    def __init__(self) -> None:
        super().__init__()
        # We abort a broken communicator ourselves; torch's watchdog would end the process.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        os.environ.setdefault("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")
        self._agent = channel.connect()
        self._changed = threading.Condition()
        self._trainer = threading.get_ident()
        self._listener = threading.Thread(target=self._listen, name="clustersession", daemon=True)
        self._listener.start()

    def announce(self, **changes: Any) -> None:
        with self._changed:
            super().announce(**changes)
            self._agent.sendall(frames.pack(self.status))

    def wait(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, seconds))

    def take_seat(self, seconds: float) -> Group | None:
        with self._changed:
            self.wait(lambda: self.loop_order.leave or self._offered_seat(), seconds)
            seat = self._offered_seat()
            if seat is None or self.loop_order.leave:
                return None
            self.group, self._trainer = open_group(seat), threading.get_ident()
        adopt_seat(seat, self.loop_order.interface)
        return self.group

    def call_regroup(self, group: Group) -> None:
        self.announce(phase="stopping")
        self.wait(lambda: group.severed)

    def can_regroup(self, group: Group) -> bool:
        return True

    def sever(self, group: Group) -> None:
        # Until it is connected, a new socket may as well be one of the script's own.
        group.sever(None if group.connected else self.loop_order.addresses or None)

    def close_group(self) -> None:
        with self._changed:  # so that no socket of the next group is taken for one of this
            group, self.group = self.group, None
        if group:
            group.close()

    def sever_present_group(self) -> None:
        with self._changed:
            if self.group:
                self.sever(self.group)

    def dismiss(self) -> None:
        """The job is over, and the process lives on."""
        for retire in self.on_dismissal:
            retire()
        self.close_group()
        atexit.unregister(self.close_group)
        with self._agent, log_and_ignore(OSError):
            self._agent.shutdown(socket.SHUT_WR)
            self._listener.join()  # so that the agent has heard all before the job's end

    def _offered_seat(self) -> Seat | None:
        seat = self.loop_order.seat
        if (
            seat
            and seat.attempt > self.status.attempt
            and seat.attempt not in self.loop_order.broken
        ):
            return seat
        return None

    def _listen(self) -> None:
        freeing: Group | None = None
        with self._agent.makefile("rb") as messages:
            while True:
                try:
                    loop_order: LoopOrder = frames.read(LoopOrder, messages)
                except (EOFError, OSError):
                    return
                with self._changed:
                    self.loop_order, group = loop_order, self.group
                    if group and group is not freeing and group.seat.attempt in loop_order.broken:
                        freeing = group
                        threading.Thread(target=self._free, args=(group,), daemon=True).start()
                    self._changed.notify_all()

    def _free(self, group: Group) -> None:
        """Get the training thread out of a broken group, or say that it cannot be done."""
        since, place, cpu = time.monotonic(), None, time.process_time()
        threading.Thread(target=self._keep_severing, args=(group,), daemon=True).start()
        while not group.closed.wait(0.5):
            frame = sys._current_frames().get(self._trainer)
            if frame is None:
                return
            module = frame.f_globals.get("__name__", "")
            computing, cpu = time.process_time() - cpu > 0.1, time.process_time()
            # A backward pass computes and communicates in one call; only its CPU time tells.
            blocked = module.startswith(_COMMUNICATING) or (
                module.startswith("torch.autograd") and not computing
            )
            if not blocked or place != (frame.f_code, frame.f_lasti):
                since, place = time.monotonic(), (frame.f_code, frame.f_lasti)
            elif time.monotonic() - since > STUCK_SECONDS:
                self.announce(phase="stuck")
                return

    def _keep_severing(self, group: Group) -> None:
        """More than once, since a group that is still forming opens new sockets."""
        while True:
            with self._changed:
                if self.group is not group:
                    return
                self.sever(group)
                self._changed.notify_all()
            if group.connected or group.closed.wait(0.02):
                return


def open_group(seat: Seat) -> Group:
    return Group(seat, _open_store, _PATIENCE)


def adopt_seat(seat: Seat, interface: str) -> None:
    os.environ.update(RANK=str(seat.rank), WORLD_SIZE=str(seat.world_size))
    os.environ.update(MASTER_ADDR=seat.address, MASTER_PORT=str(seat.port))
    os.environ.update(dict.fromkeys(os.environ[OURS_VARIABLE].split(), interface))
    if to := reporter():
        to.attempt, to.rank, to.world_size = seat.attempt, seat.rank, seat.world_size


def _open_store(group: Group) -> dist.Store:
    seat = group.seat
    if seat.rank != 0 and not wait_for_store(
        seat.address, seat.port, _STORE_SECONDS, lambda: group.severed
    ):
        raise Interrupted(f"Rank 0's store at {seat.address}:{seat.port} did not open.")
    timeout = timedelta(seconds=2)  # it retries for this long if rank 0 has died just now
    if seat.rank != 0:
        store = dist.TCPStore(seat.address, seat.port, timeout=timeout, wait_for_workers=False)
    else:
        try:
            store = host_store(seat.address, seat.port, timeout=timeout)
        except OSError as error:
            raise Interrupted(f"Rank 0's store cannot open: {error}.") from None
    store.set_timeout(_PATIENCE)
    return store


_appointed: list[Supervisor] = []


def appoint(successor: Supervisor) -> None:
    _appointed[:] = [successor]


def supervisor() -> Supervisor:
    if not _appointed:
        # Under Ray or MPI the seats are theirs to give, as torchrun's are.
        is_ddp = channel.worker_folder() and "TORCHELASTIC_ERROR_FILE" in os.environ
        appoint(SessionSupervisor() if is_ddp else Supervisor())
    return _appointed[0]


def check_group() -> None:
    """Raises if the present attempt has lost a member."""
    if group := supervisor().group:
        group.check()
