"""Make-believe providers, agents and ranks around the real scheduler. Each moves when told."""

import itertools
from dataclasses import dataclass, field, replace

from clustersession import scheduler
from clustersession.controller.state_rows import StateRows
from clustersession.model.commands import Run
from clustersession.model.snapshot import TimelineEvent
from clustersession.model.specs import Allocation, JobSpec, Program, SessionSpec
from clustersession.model.status import Facts, Interface, LoopStatus, NodeStatus, WorkerStatus
from clustersession.protocol import frames
from clustersession.scheduler.events import (
    Adopted,
    Allocated,
    Heard,
    Lost,
    Observed,
    Released,
    Tick,
)
from clustersession.scheduler.files_state import CancelTransfer, StartTransfer
from clustersession.scheduler.orders import Orders
from clustersession.scheduler.state import State
from clustersession.scheduler.turn import (
    Allocate,
    AnnounceCheckpoints,
    Archive,
    Boot,
    RecordNodes,
    Release,
    RemoveCheckpoints,
)
from clustersession.scheduler.view import snapshot_of
from tests.unit.world_files import Disks

NETWORKS = ("ib0", "eth0")
BUG = 'Traceback (most recent call last):\n  File "train.py", line 1\nKeyError: 7\n'
ECHO = (
    'Traceback (most recent call last):\n  File "train.py", line 1\n'
    "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer\n"
)


@dataclass
class Agent:
    boot: int
    ports: list
    workers: dict = field(default_factory=dict)
    dead: bool = False
    cut: bool = False
    reach: dict = field(default_factory=dict)


class World:
    def __init__(self, nodes, ranks=1, folder="local", allocation=None, **settings):
        """`folder` is "local", or how remote nodes see it: "shared" or "copied"."""
        provider = "local" if folder == "local" else "ssh"
        self.state = State(SessionSpec("test", provider, {}, nodes, "python", **settings), nodes)
        self.disks, self._allocation = Disks(self, folder), allocation or {}
        self.now, self.wake_at, self.ranks = 1000.0, None, ranks
        self.pending = {}  # each node's effect that has not finished
        self.agents, self.allocated, self.events = {}, set(), []
        self.archived, self.removed_checkpoints, self.kept_checkpoints = [], [], []
        self.save_error = ""  # of every parting checkpoint
        self.saving = set()  # workers
        self.cuts = set()  # two nodes, and the network on which they cannot reach each other
        self.arrived = {}  # the workers that have reached each attempt
        self._rushed = None  # the orders, while the scheduler only takes note
        self._orders, self._rows, self._stored = Orders("id"), StateRows(), {}
        self._ports = itertools.count(20000)
        self.event(Tick())

    @property
    def view(self):
        return snapshot_of(self.state)

    @property
    def job(self):
        return self.view.jobs[-1]

    @property
    def orders(self):
        return self._orders.for_nodes(self.state)

    def stored_state(self):
        """What a new controller would load, were the changes since the last call stored."""
        self._stored.update(self._rows.changes(self.state))
        return StateRows().load(frame for _, frame in sorted(self._stored.items()) if frame)

    def kinds(self):
        return [event.kind for event in self.events]

    def command(self, command):
        return self._take(scheduler.on_command(self.state, command, self.now))

    def event(self, event):
        take = scheduler.on_event if self._rushed is None else scheduler.record_event
        self._take(take(self.state, event, self.now))

    def run(self, kind="ordinary", **settings):
        return self.command(Run(JobSpec(kind, Program("script", kind), **settings)))

    def wait(self, seconds):
        end = self.now + seconds
        while self.wake_at is not None and self.wake_at <= end:
            self.now = max(self.now, self.wake_at) + 1e-6
            self.event(Tick())
        self.now = max(self.now, end)

    def replace_controller(self):
        self.state, self._orders = self.stored_state(), Orders("id")
        self.disks.running.clear()
        self.event(Adopted())

    def settle(self, seconds=0):
        """Let everything that can move do so, and time pass in between."""
        for pause in (0, *[seconds / 8] * 8) if seconds else (0,):
            self.wait(pause)
            for _ in range(200):
                before = frames.pack(self.state), dict(self.pending)
                for name in list({**self.state.nodes, **self.state.files.nodes}):
                    self.move(name)
                self.wait(0)
                if before == (frames.pack(self.state), self.pending):
                    break
            else:
                raise AssertionError("the session never comes to rest")

    def rush(self):
        """All nodes' news shares one decision."""
        self._rushed = self.orders
        for name in list(self.state.nodes):
            self.move(name)
        self._rushed = None
        self.event(Tick())

    def move(self, name):
        match self.pending.pop(name, None):
            case Allocate():
                self.allocated.add(name)
                self.event(Allocated(name, Allocation(name, **self._allocation)))
            case Boot(boot=boot):
                if name not in self.agents or self.agents[name].boot != boot:
                    self.agents[name] = Agent(boot, [])
            case Release(keep_files=keep_files):
                self.disks.release(name, keep_files)
                self.allocated.discard(name)
                self.agents.pop(name, None)
                self.event(Released(name))
        self.disks.move(name)
        if name not in self.pending and name in self.agents:
            self._move_agent(name, self.agents[name])

    def live_workers(self):
        return [
            (name, worker)
            for name, agent in self.agents.items()
            for worker in agent.workers.values()
            if not agent.dead and worker.pid and worker.exit is None and not worker.gone
        ]

    def end_worker(self, name, worker, exit, raised=None):
        self.agents[name].workers[worker.id] = replace(worker, exit=exit, raised=raised, gone=True)

    def finish_job(self, job=None):
        for name, worker in self.live_workers():
            if job and worker.id not in self.state.job(job).workers:
                continue
            if worker.loop is None or worker.loop.phase == "training":
                loop = worker.loop and replace(worker.loop, phase="outside")
                self.end_worker(name, replace(worker, loop=loop), 0)

    def _take(self, turn):
        self.wake_at = turn.wake_at
        for effect in turn.effects:
            if isinstance(effect, TimelineEvent):
                self.events.append(effect)
            elif isinstance(effect, Archive):
                self.archived.append(effect.job)
            elif isinstance(effect, RemoveCheckpoints):
                self.removed_checkpoints.append(effect.job)
            elif isinstance(effect, AnnounceCheckpoints):
                self.kept_checkpoints.append(effect.job)
            elif isinstance(effect, StartTransfer | CancelTransfer):
                self.disks.take(effect)
            elif not isinstance(effect, RecordNodes):
                self.pending[effect.node] = effect
        return turn.answer

    def _move_agent(self, name, agent):
        if agent.dead:
            self.event(Lost(name, agent.boot, "its agent ended"))
            return
        self.event(Heard(name, agent.boot, silent=agent.cut))
        if agent.cut:
            return
        given = self.orders if self._rushed is None else self._rushed
        if orders := given.get(name):
            self.disks.see(name, agent, orders)
            agent.ports = [port for port in agent.ports if port not in orders.used_ports]
            agent.workers = {o.id: self._follow(agent.workers.get(o.id), o) for o in orders.workers}
            agent.reach = {p.identity: self._probe(name, p) for p in orders.peers}
        agent.ports += itertools.islice(self._ports, 2 - len(agent.ports))
        interfaces = tuple(Interface(network, f"{network}.{name}") for network in NETWORKS)
        facts = Facts(
            name, f"{name}/{agent.boot}", interfaces, 1, 1, "/tmp", 8, name, 0, self.ranks
        )
        status = NodeStatus(
            facts, True, tuple(agent.ports), tuple(agent.workers.values()), agent.reach
        )
        self.event(Observed(name, agent.boot, status))

    def _probe(self, name, peer):
        other, _, boot = peer.identity.partition("/")
        target = self.agents.get(other)
        up = target is not None and target.boot == int(boot) and not (target.cut or target.dead)
        broken = {network for *pair, network in self.cuts if set(pair) == {name, other}}
        return {
            address: up and address.partition(".")[0] not in broken for address in peer.addresses
        }

    def _follow(self, worker, order):
        if order.stop_within is not None:
            return replace(worker or WorkerStatus(order.id), gone=True)
        if worker is None or (worker.pid is None and not worker.gone):
            if order.refusal:
                return WorkerStatus(order.id, exit=127, refusal=order.refusal, gone=True)
            return WorkerStatus(order.id, pid=None if order.staging else order.id)
        worker = replace(worker, saving=order.id in self.saving if order.watch_saves else None)
        if worker.gone or order.program.target in (
            "ordinary",
            "clustersession.runtimes.cells.worker",
        ):
            return worker
        if worker.loop is None or order.loop_order is None:
            loop = LoopStatus("waiting", checkpoints="saved")
            if order.program.target != "checkpointing":
                loop = LoopStatus("waiting", checkpoints="/session/job", kept_in="/session/job")
            return replace(worker, loop=worker.loop or loop)
        return replace(worker, loop=self._loop(order, worker.loop))

    def _loop(self, order, loop):
        loop_order, seat = order.loop_order, order.loop_order.seat
        if loop.phase in ("training", "paused", "forming") and loop.attempt in loop_order.broken:
            return replace(loop, phase="broken")
        if loop.phase in ("training", "paused", "forming"):
            if len(self.arrived[order.label.job, loop.attempt]) < loop.world_size:
                return loop
            if loop_order.directive.dissolved >= loop.attempt:
                return replace(loop, phase="waiting", holds=True)
            phase = "paused" if loop_order.directive.paused else "training"
            return replace(loop, phase=phase, holds=True, serial=loop_order.directive.serial)
        if loop_order.leave and loop_order.directive.save and self.save_error:
            phase = "saving" if loop_order.must_save else "left"
            return replace(loop, phase=phase, save_error=self.save_error, save_was_final=True)
        if loop_order.leave:
            return replace(loop, phase="left", save_error="")
        if seat and seat.attempt > loop.attempt and seat.attempt not in loop_order.broken:
            self.arrived.setdefault((order.label.job, seat.attempt), set()).add(order.id)
            place = {"attempt": seat.attempt, "rank": seat.rank, "world_size": seat.world_size}
            return replace(loop, phase="forming", **place)
        return loop
