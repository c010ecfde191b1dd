"""Tells this process its place in each attempt: from a session's agent, or torchrun's variables."""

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

from clustersession.elastic import nccl
from clustersession.elastic.group import AttemptAborted, Group
from clustersession.host.interfaces import interface_variables
from clustersession.model.checkpoint_names import FIXED_SIZE, RUN_VARIABLE
from clustersession.model.debug import log_and_ignore
from clustersession.model.orders import LoopOrder, Seat
from clustersession.model.status import LoopStatus
from clustersession.protocol import frames
from clustersession.protocol.rank import OURS_VARIABLE
from clustersession.rank import channel, preemption
from clustersession.rank.reporting import reporter
from clustersession.rank.stores import host_store, wait_for_store

STUCK_SECONDS = 10.0
_STORE_SECONDS = 3600.0  # rank 0 may still be loading its data
_PEER_TIMEOUT = timedelta(days=20)  # a peer may just be busy; the controller notices a dead one
_REGROUP_POLL_SECONDS = 0.2
_COMMUNICATING = ("torch.distributed", "torch.nn.parallel", "torch.cuda", "clustersession.elastic")
_inherited: dict[int, dist.Store] = {}  # by port


class Supervisor:
    """Outside a session: one seat for ever, and a failed peer is an error like any other."""

    is_in_cell = False

    def __init__(self) -> None:
        self.loop_order = LoopOrder()
        self.status = LoopStatus("waiting")
        self.group: Group | None = None
        self.models: list[weakref.ref[nn.Module]] = []  # of each loop that it has entered
        self.on_job_end: set[Callable[[], None]] = set()
        self.keeps_checkpoints = RUN_VARIABLE in os.environ  # for a loop that names no folder
        self._store: dist.Store | None = None
        atexit.register(self._close_at_exit)

    @property
    def passes(self) -> int:
        return len(self.models)

    def for_training(self) -> "Supervisor":
        """The supervisor that a loop runs under from now on."""
        return self

    def job_identity(self) -> str:
        if channel.worker_folder() and "TORCHELASTIC_RUN_ID" not in os.environ:
            return FIXED_SIZE + os.environ.get(RUN_VARIABLE, secrets.token_hex(5))
        run = os.environ.get("TORCHELASTIC_RUN_ID")
        if run == "none":  # torchrun's default; its own process is the same for all restarts
            return f"torchrun-{os.getppid()}"
        return run or secrets.token_hex(5)

    def announce(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)

    def warn(self, message: str, from_any_rank: bool = False) -> None:
        if (from_any_rank or self.status.rank == 0) and message != self.status.warning:
            print(f"clustersession: {message}", file=sys.stderr, flush=True)
            self.announce(warning=message)

    def wait(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Wait for new orders from the agent to make the condition true."""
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

    def request_regroup(self, group: Group) -> None:
        """Get the other ranks out of their step, and into the next attempt."""
        group.store.set(group.flag("regroup"), "")
        if group.uses_nccl:
            while not group.aborted:  # until `_abort_on_request` has acted
                time.sleep(0.01)
        else:
            group.abort()

    def watch(self, group: Group) -> None:
        """Called once the group is connected. Gloo passes an abort on, but NCCL does not."""
        if group.uses_nccl:
            args = (group, group.store)
            threading.Thread(target=self._abort_on_request, args=args, daemon=True).start()

    def can_regroup(self, group: Group) -> bool:
        try:
            return group.store.check([group.flag("regroup")])
        except dist.DistError:
            return False

    def abort(self, group: Group) -> None:
        group.abort()

    def close_group(self, in_background: bool = False) -> None:
        group, self.group = self.group, None
        if group:
            group.close(in_background=in_background)

    def _abort_on_request(self, group: Group, store: dist.Store) -> None:
        with log_and_ignore(dist.DistError):  # the launcher ends a job whose store has gone
            while not store.check([group.flag("regroup")]):
                if group.closed.wait(_REGROUP_POLL_SECONDS):
                    return
            # All abort together, since torch's watchdog ends a rank that sees a peer go first.
            group.all_arrive("regroup", 5 * _REGROUP_POLL_SECONDS, store)
            group.abort()

    def _close_at_exit(self) -> None:
        group, self.group = self.group, None
        if group:
            group.close(orderly=not hasattr(sys, "last_value"))  # set by an uncaught exception


class SessionSupervisor(Supervisor):
    """Inside a session: the agent offers seats, and says which attempts are broken."""

    def __init__(self) -> None:
        super().__init__()
        self.keeps_checkpoints = True
        nccl.configure()
        preemption.outlive_notice()
        self._agent = channel.connect()
        self._announced: LoopStatus | None = None
        self._changed = threading.Condition()
        self._training_thread = threading.get_ident()
        self._listener = threading.Thread(target=self._listen, name="clustersession", daemon=True)
        self._listener.start()

    def announce(self, **changes: Any) -> None:
        with self._changed:
            super().announce(**changes)
            if self.status != self._announced:
                self._announced = self.status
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
            self.group, self._training_thread = open_group(seat), threading.get_ident()
        adopt_seat(seat, self.loop_order.interface)
        return self.group

    def request_regroup(self, group: Group) -> None:
        self.announce(phase="stopping")
        self.wait(lambda: group.aborted)

    def watch(self, group: Group) -> None:
        """The agent's orders already say when to abort."""

    def can_regroup(self, group: Group) -> bool:
        return True

    def abort(self, group: Group) -> None:
        # Until it is connected, a new socket may as well be one of the script's own.
        group.abort(None if group.connected else self.loop_order.addresses or None)

    def close_group(self, in_background: bool = False) -> None:
        with self._changed:  # so that no socket of the next group is taken for one of this
            group, self.group = self.group, None
        if group:
            group.close(in_background=in_background)

    def abort_current_group(self) -> None:
        with self._changed:
            if self.group:
                self.abort(self.group)

    def end_job(self) -> None:
        """The job is over, and the process lives on."""
        for retire in self.on_job_end:
            retire()
        self.close_group()
        atexit.unregister(self._close_at_exit)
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
        interrupted: Group | None = None
        with self._agent.makefile("rb") as messages:
            while True:
                try:
                    loop_order: LoopOrder = frames.read(LoopOrder, messages)
                except (EOFError, OSError):
                    return
                with self._changed:
                    self.loop_order, group = loop_order, self.group
                    if (
                        group
                        and group is not interrupted
                        and group.seat.attempt in loop_order.broken
                    ):
                        interrupted = group
                        threading.Thread(
                            target=self._interrupt_training, args=(group,), daemon=True
                        ).start()
                    self._changed.notify_all()

    def _interrupt_training(self, group: Group) -> None:
        """Get the training thread out of a broken group, or say that it cannot be done."""
        since, place, cpu = time.monotonic(), None, time.process_time()
        threading.Thread(target=self._keep_aborting, args=(group,), daemon=True).start()
        while not group.closed.wait(0.5):
            frame = sys._current_frames().get(self._training_thread)
            if frame is None:
                return
            module = frame.f_globals.get("__name__", "")
            computing, cpu = time.process_time() - cpu > 0.1, time.process_time()
            # A backward pass computes and communicates in one call; only its CPU time tells.
            blocked = module.startswith(_COMMUNICATING) or (
                module.startswith("torch.autograd") and not computing
            )
            # Gloo's start ends by itself, and this rank may be the last to hold the state.
            patience = STUCK_SECONDS + (0 if group.connected else group.longest_start)
            if not blocked or place != (frame.f_code, frame.f_lasti):
                since, place = time.monotonic(), (frame.f_code, frame.f_lasti)
            elif time.monotonic() - since > patience:
                self.announce(phase="stuck")
                return

    def _keep_aborting(self, group: Group) -> None:
        """More than once, since a group that is still forming opens new sockets."""
        while True:
            with self._changed:
                if self.group is not group:
                    return
                self.abort(group)
                self._changed.notify_all()
            if group.connected or group.closed.wait(0.02):
                return


def open_group(seat: Seat) -> Group:
    return Group(seat, _open_store, _PEER_TIMEOUT)


def adopt_seat(seat: Seat, interface: str) -> None:
    os.environ.update(RANK=str(seat.rank), WORLD_SIZE=str(seat.world_size))
    os.environ.update(MASTER_ADDR=seat.address, MASTER_PORT=str(seat.port))
    ours = os.environ[OURS_VARIABLE].split()
    os.environ.update({k: v for k, v in interface_variables(interface).items() if k in ours})
    if to := reporter():
        to.attempt, to.rank, to.world_size = seat.attempt, seat.rank, seat.world_size


def inherit_store(port: int, store: dist.Store) -> None:
    """The script's own process group has opened the first attempt's store, which must stay."""
    _inherited[port] = store


def _open_store(group: Group) -> dist.Store:
    seat = group.seat
    if seat.rank != 0 and not wait_for_store(
        seat.address, seat.port, _STORE_SECONDS, lambda: group.aborted
    ):
        raise AttemptAborted(f"Rank 0's store at {seat.address}:{seat.port} did not open.")
    timeout = timedelta(seconds=2)  # it retries for this long if rank 0 has died just now
    if seat.rank != 0 or seat.port in _inherited:
        store = dist.TCPStore(seat.address, seat.port, timeout=timeout, wait_for_workers=False)
    else:
        try:
            store = host_store(seat.address, seat.port, timeout=timeout)
        except OSError as error:
            raise AttemptAborted(f"Rank 0's store cannot open: {error}.") from None
    store.set_timeout(_PEER_TIMEOUT)
    return store


_current: list[Supervisor] = []


def set_supervisor(replacement: Supervisor) -> None:
    _current[:] = [replacement]


def supervisor() -> Supervisor:
    if not _current:
        # Under Ray or MPI the seats are theirs to give, as torchrun's are.
        is_ddp = channel.worker_folder() and "TORCHELASTIC_ERROR_FILE" in os.environ
        set_supervisor(SessionSupervisor() if is_ddp else Supervisor())
    return _current[0]


def check_group() -> None:
    """Raises if the present attempt has lost a member."""
    if group := supervisor().group:
        group.check()
