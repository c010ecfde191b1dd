"""Keeps a Ray node on each of the session's nodes, from when Ray is first wanted."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from clustersession.diagnosis.first_cause import first_cause
from clustersession.diagnosis.outcomes import RankOutcome
from clustersession.model.orders import NO_JOB, NO_RANK, Label, Placement, Seat, WorkerOrder
from clustersession.model.specs import Program
from clustersession.model.words import counted
from clustersession.runtimes.ray.messages import RayNodeStatus, RayOrder, RayStatus, RayView
from clustersession.scheduler import attempts
from clustersession.scheduler.orders import OrderContext
from clustersession.scheduler.service import Service
from clustersession.scheduler.state import JobRecord, Node, State, WorkerRecord
from clustersession.scheduler.turn import Turn

START_TRIES = 3
START_SECONDS = 300.0
DRAIN_SECONDS = 25.0
_PLACE = Placement(Seat(0, NO_RANK, 0, "", 0), 0, 0, 0, 0, threads=1, role="ray", kind="helper")


@dataclass
class RayCluster(Service):
    """The session's Ray cluster. Each of its nodes is one worker."""

    wanted: bool = False
    clients: bool = False  # a notebook wants to connect
    folder: str = "/"  # where Ray's workers run while there is no job
    workers: dict[int, WorkerRecord] = field(default_factory=dict)
    head_id: int = 0
    started: bool = False  # all its nodes have joined this head once
    since: dict[str, float] = field(default_factory=dict)  # when it was started, by node
    failures: dict[str, int] = field(default_factory=dict)  # by node
    dead: list[str] = field(default_factory=list)  # Ray's ids of nodes, until the head knows
    problem: str | None = None

    @property
    def all_workers(self) -> dict[int, WorkerRecord]:
        return self.workers

    @property
    def head(self) -> WorkerRecord | None:
        head = self.workers.get(self.head_id)
        return head if head and head.stop_within is None else None

    @property
    def head_status(self) -> RayStatus | None:
        return _status_of(self.head) if self.head else None

    @property
    def leader(self) -> str | None:
        return self.head.node if self.head else None

    @property
    def is_busy(self) -> bool:
        in_call = any(w.status.details_as(RayNodeStatus).working for w in self._active())
        return in_call or bool(self.head_status and self.head_status.busy)

    def want(self) -> None:
        self.wanted, self.problem, self.failures = True, None, {}

    def running_job(self, state: State) -> JobRecord | None:
        job = state.first_job
        return job if job and job.spec.runtime == self.runtime else None

    def reconcile(self, turn: Turn) -> None:
        state = turn.state
        for worker in self._active():
            self._review(turn, worker)
        if self.head and not state.nodes[self.head.node].usable and not state.stopping:
            self._lose_head(turn, f"{self.head.node} is leaving or restarting")
        self._check_versions(turn)
        if not self.wanted or self.problem or (state.stopping and not state.first_job):
            attempts.stop(self._active(), within=0)
        self.workers = {id: w for id, w in self.workers.items() if not w.status.gone}
        if head := self.head_status:
            self.dead = [id for id in self.dead if id not in head.unregistered]
        if self.wanted and not self.problem and (self.head or not self.workers):
            self._add_workers(turn)
        if self.head and not self.started and self.obstacle(state, state.wanted) is None:
            self.started = True
            turn.note("ray_ready", f"Ray is ready on {counted(len(self._registered()), 'node')}.")

    def lose_node(self, turn: Turn, node: Node, cause: str) -> None:
        for worker in list(self.workers.values()):
            if worker.node == node.name:
                self._remove(turn, worker, cause)
                del self.workers[worker.id]

    def needs(self, state: State, node: Node) -> bool:
        """At the session's end the driver goes first, or it would complain of each node."""
        job = self.running_job(state)
        is_needed = not state.stopping or bool(job and job.workers)
        return is_needed and any(worker.node == node.name for worker in self._registered())

    def works_for(self, job: JobRecord) -> bool:
        return job.spec.runtime == self.runtime

    def has_finished_with(self, state: State, job: JobRecord) -> bool:
        heard = (w for w in self._active() if not state.nodes[w.node].silent)
        return all(w.status.details_as(RayNodeStatus).serving != job.id for w in heard)

    def obstacle(self, state: State, need: int) -> str | None:
        """Why Ray is not ready on so many nodes."""
        ready = [worker for worker in self._registered() if state.nodes[worker.node].usable]
        usable = sum(node.usable for node in state.nodes.values())
        if usable < max(1, need):
            return attempts.shortage(state, usable, max(1, need))
        given_up = sum(map(self._is_given_up, state.nodes.values()))
        if not any(worker is self.head for worker in ready) or len(ready) < usable - given_up:
            return f"Ray is starting, and {len(ready)} of {counted(usable, 'node')} have joined it."
        return None

    def view(self, state: State) -> RayView | None:
        if not self.wanted or state.stopping:
            return None
        if self.problem:
            return RayView("failed", 0, reason=self.problem)
        reason = self.obstacle(state, state.wanted - state.unreplaced) or ""
        nodes = len(self._registered())
        view = RayView("ready" if self.started else "starting", nodes, reason=reason)
        if head := self.head_status:
            view = replace(view, head=self.leader, address=head.head)
            view = replace(view, dashboard=head.dashboard, client_port=head.client_port)
        return view

    def endpoint(self, state: State, port: str) -> tuple[str, str, int] | None:
        if not (self.leader and (head := self.head_status)):
            return None
        client = f"//127.0.0.1:{head.client_port or 0}"
        url = urlsplit(head.dashboard if port == "dashboard" else client)
        return (self.leader, url.hostname, url.port) if url.hostname and url.port else None

    def orders(self, state: State, context: OrderContext) -> Iterator[tuple[str, WorkerOrder]]:
        """The label and the program are those of the job that Ray's workers now work for."""
        label = Label(NO_JOB, 0, NO_RANK, "ray")
        program = Program("cell", "", folder=self.folder, home=self.folder)
        if (job := self.running_job(state)) and job.workers:
            label, program = replace(label, job=job.id, attempt=job.attempt), job.spec.program
        for worker in self.workers.values():
            node = state.nodes[worker.node]
            order = WorkerOrder(
                worker.id,
                label,
                program,
                env={},
                local_rank=0,
                threads=1,
                stop_within=worker.stop_within,
                interface=node.interface.name if node.interface else "",
                config=self._ray_order(state, worker, context.token),
            )
            yield node.name, order

    def _ray_order(self, state: State, worker: WorkerRecord, token: str) -> RayOrder:
        node = state.nodes[worker.node]
        facts = attempts.facts_of(node)
        staying = (n for n in state.nodes.values() if (n.staying and not n.spare) or n is node)
        is_local = state.spec.is_local  # where those that still boot will share it too
        sharing = sum(n.facts.cpu_pool == facts.cpu_pool if n.facts else is_local for n in staying)
        return RayOrder(
            token,
            node.name,
            node.address,
            cpus=max(facts.ranks, facts.cpus // sharing),
            gpus=facts.gpus,
            neighbours=sharing,
            memory=node.allocation.memory if node.allocation else None,
            head=self._head_address(worker),
            is_whole=self.started,
            clients=self.clients,
            dead=tuple(self.dead) if worker is self.head else (),
            drain_seconds=DRAIN_SECONDS if node.drain and not state.stopping else None,
        )

    def _active(self) -> list[WorkerRecord]:
        return [worker for worker in self.workers.values() if worker.stop_within is None]

    def _registered(self) -> list[WorkerRecord]:
        return [worker for worker in self._active() if _ray_id(worker)]

    def _head_address(self, worker: WorkerRecord) -> str | None:
        head = self.head_status
        if head is None or _status_of(worker) is None:
            return None
        if worker is not self.head:
            return head.head or None
        return "" if head.id or all(map(_status_of, self._active())) else None

    def _review(self, turn: Turn, worker: WorkerRecord) -> None:
        node, has_joined = turn.state.nodes[worker.node], bool(_ray_id(worker))
        if worker.stop_within is not None:
            return
        if node.drain and worker is not self.head and not (has_joined and worker.alive):
            self._remove(turn, worker, "")
        elif not worker.alive:
            cause = first_cause([RankOutcome(NO_RANK, worker.node, worker.status, "Ray")])
            permanent = cause is not None and cause.kind in ("import_error", "cannot_start")
            self._failed(turn, worker, str(cause or f"Ray on {node.name} has ended."), permanent)
        elif not has_joined and turn.passed(self.since[node.name] + START_SECONDS):
            why = f"Ray on {node.name} has not started in {START_SECONDS:.0f} s."
            self._failed(turn, worker, why, permanent=True)
        elif has_joined and turn.now - self.since[node.name] > START_SECONDS:
            self.failures.pop(node.name, None)

    def _failed(self, turn: Turn, worker: WorkerRecord, why: str, permanent: bool) -> None:
        sentence = why.partition("\n")[0]
        tries = self.failures[worker.node] = self.failures.get(worker.node, 0) + 1
        if permanent or tries >= START_TRIES:
            self.failures[worker.node] = START_TRIES
            if self.started and worker is not self.head:
                sentence += " Ray goes on without that node."
            else:
                self.problem = why
        turn.note("ray_failed", sentence, worker.node)
        self._remove(turn, worker, f"Ray on {worker.node} failed")

    def _check_versions(self, turn: Turn) -> None:
        head = self.head_status
        for worker in self._active():
            if head and (own := _status_of(worker)) and own.version != head.version:
                why = (
                    f"{worker.node} has {own.version}, and {self.leader} has {head.version}. "
                    "Ray needs the very same on every node; see start's `python=` and `setup=`."
                )
                self._failed(turn, worker, why, permanent=True)

    def _remove(self, turn: Turn, worker: WorkerRecord, cause: str) -> None:
        if worker is self.head:
            self._lose_head(turn, cause)
        elif worker.stop_within is None and (id := _ray_id(worker)):
            self.dead.append(id)
        attempts.stop([worker], within=0)

    def _lose_head(self, turn: Turn, cause: str) -> None:
        state, job, driver = turn.state, turn.state.first_job, self.running_job(turn.state)
        if self.head and self.started and not state.stopping and not self.problem:
            message = (
                f"Ray lost its head, since {cause}, and starts again. Its objects, actors and "
                "running tasks are gone, and files such as checkpoints stay."
            )
            if driver and not driver.outcome:
                message = driver.warning = f"{message} The driver starts from its beginning."
            else:
                message += " s.ray() connects again."
            turn.note("ray_head_lost", message, self.leader, job.id if job else None)
        attempts.stop(self._active(), within=0)
        self.started, self.dead = False, []

    def _add_workers(self, turn: Turn) -> None:
        taken = {worker.node for worker in self.workers.values()}
        for node in sorted(turn.state.nodes.values(), key=lambda node: node.retiring):
            if node.usable and not (node.silent or node.name in taken or self._is_given_up(node)):
                worker = attempts.new_worker(turn.state, node, _PLACE)
                self.head_id = self.head.id if self.head else worker.id
                self.workers[worker.id], self.since[node.name] = worker, turn.now
                turn.passed(turn.now + START_SECONDS)

    def _is_given_up(self, node: Node) -> bool:
        return node.usable and self.failures.get(node.name, 0) >= START_TRIES


def _status_of(worker: WorkerRecord) -> RayStatus | None:
    return worker.status.details_as(RayNodeStatus).ray


def _ray_id(worker: WorkerRecord) -> str:
    """Empty until the node has registered with the head."""
    status = _status_of(worker)
    return status.id if status else ""
