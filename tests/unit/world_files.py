"""Make-believe disks for `World`. A file is a number, and a folder is a set of them."""

from collections import defaultdict
from dataclasses import dataclass

from clustersession.scheduler.files_state import (
    BackUpCheckpoint,
    CancelTransfer,
    Collect,
    Deliver,
    EndProcesses,
    KeepDisk,
    Stage,
    TransferDone,
    TransferFailed,
)


@dataclass
class Start:
    node: str
    saw: set
    written_by_earlier_attempts: set


class Disks:
    def __init__(self, world, folder):
        self._world, self._copied = world, folder == "copied"
        self.home, self.on_node = set(), defaultdict(set)
        self.running = {}  # tasks, by the id of their transfer
        self.done, self.starts = [], []
        self.full = set()  # nodes whose results cannot be written at home
        self.unreachable = set()  # hosts, whether or not they still have an agent
        self.stalled = ()  # kinds of task that do not move
        self.kept_disks, self.fingerprint = set(), "first"
        self._attempts = {}  # that wrote each file

    def write(self, name):
        """The node's rank writes a file, if it has a rank."""
        state = self._world.state
        live = [
            state.worker(w.id)
            for node, w in self._world.live_workers()
            if node == name and state.job_of(w.id)
        ]
        if worker := next(filter(None, live), None):
            file = len(self._attempts) + 1
            self._attempts[file] = worker.place.seat.attempt
            (self.on_node[name] if self._copied else self.home).add(file)
            return file
        return None

    def take(self, effect):
        if isinstance(effect, CancelTransfer):
            self.running.pop(effect.id, None)
        else:
            self.running[effect.id] = effect.task

    def see(self, name, agent, orders):
        """Record what each rank finds when it starts."""
        for order in orders.workers:
            known = agent.workers.get(order.id)
            is_new = known is None or (known.pid is None and not known.gone)
            if is_new and order.label.job and not order.staging and order.stop_within is None:
                earlier = {f for f, by in self._attempts.items() if by < order.label.attempt}
                self.starts.append(Start(name, set(self.on_node[name]), earlier))

    def release(self, name, keep_files):
        assert keep_files or self.on_node[name] <= self.home, "a node went with the only copy"

    def move(self, name):
        for number, task in list(self.running.items()):
            if task.node == name and not isinstance(task, self.stalled) and number in self.running:
                del self.running[number]
                self._world.event(self._outcome(number, task))

    def _outcome(self, number, task):
        node, agent = task.node, self._world.agents.get(task.node)
        if node in self.unreachable or (agent and agent.cut):
            if not isinstance(task, KeepDisk):
                return TransferFailed(number, "link", "it does not answer")
        elif isinstance(task, Collect) and node in self.full and self.on_node[node] - self.home:
            return TransferFailed(number, "file", "model.pt: No space left on device")
        self.done.append(task)
        return self._perform(number, task)

    def _perform(self, number, task):
        node = task.node
        match task:
            case Stage():
                self.on_node[node] |= self.home
                return TransferDone(number, path="/copy" if self._copied else task.folder)
            case Collect():
                files = len(self.on_node[node] - self.home)
                self.home |= self.on_node[node]
                return TransferDone(number, files=files, missing=task.outputs)
            case BackUpCheckpoint():
                return TransferDone(number, saved=task.steps)
            case Deliver():
                return TransferDone(number, fingerprint=self.fingerprint)
            case KeepDisk():
                (self.kept_disks.add if task.keep else self.kept_disks.discard)(node)
                return TransferDone(number, disk=f"vol-{node}")
            case EndProcesses():
                self._world.agents.pop(node, None)
        return TransferDone(number)
