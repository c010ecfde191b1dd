"""Everything that the scheduler knows. It is stored before the effects of a change run.

The fields of a node's or a worker's record are replaced and never changed in place, so that a
change is quick to find.
"""

import bisect
from dataclasses import dataclass, field
from typing import Literal

from clustersession.model.commands import Chaos
from clustersession.model.debugging import ProfileOrder, PromptAnswer
from clustersession.model.evidence import AttemptSetup, MissingFile
from clustersession.model.orders import Directive, Edit, Placement, Seat
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.snapshot import Diagnosis
from clustersession.model.specs import Allocation, Capacity, JobSpec, SessionSpec, Term
from clustersession.model.stacks import Stack
from clustersession.model.status import Facts, Interface, LoopStatus, WorkerStatus
from clustersession.scheduler.files_state import Files
from clustersession.scheduler.service import Service

Outcome = Literal["succeeded", "failed", "cancelled"]


@dataclass(frozen=True)
class Drain:
    then: Literal["restart", "release"]
    since: float


@dataclass
class Node:
    name: str
    phase: Literal["requested", "booting", "ready", "releasing"] = "requested"
    boot: int = 1  # each restart is a new boot, with a new agent
    since: float = 0.0
    allocation: Allocation | None = None
    facts: Facts | None = None
    drain: Drain | None = None
    silent: bool = False  # the controller does not hear from it
    late: bool = False  # with its heartbeats, which makes its peers probe it at once
    warmed: bool = False
    interface: Interface | None = None
    detail: str = ""
    term: Term | None = None
    spare: bool = False  # it is held beyond the session's size, and does no work yet
    retiring: bool = False  # it works on until its successor is ready
    expired: bool = False
    suspended: bool = False
    resumed_at: float | None = None
    since_paid: float = 0.0
    ports: tuple[int, ...] = ()
    used_ports: tuple[int, ...] = ()
    reach: dict[str, dict[str, bool]] = field(default_factory=dict)
    misses: tuple[str, ...] = ()  # the peers in `reach` that fail to answer at some address
    frozen_peers: tuple[str, ...] = ()

    @property
    def address(self) -> str:
        return self.interface.address if self.interface else ""

    @property
    def unheard(self) -> bool:
        return self.silent or self.late

    @property
    def staying(self) -> bool:
        return self.phase != "releasing" and not (self.drain and self.drain.then == "release")

    @property
    def usable(self) -> bool:
        return self.phase == "ready" and self.drain is None and not self.spare


@dataclass
class WorkerRecord:
    id: int
    node: str
    place: Placement
    status: WorkerStatus
    seat: Seat | None = None
    # Those that it is, or may still be, a member of.
    attempts: tuple[int, ...] = ()
    failed_at: float | None = None
    standby: bool = False  # it waits on a spare, and is no member of its job yet
    lost: bool = False  # it went down with its node
    leaving: float | None = None  # when its loop was told to leave
    stop_within: float | None = None
    config: RuntimeData | None = None  # what its runtime chose when it placed the worker
    stack: Stack | None = None  # where it was when a peer failed
    missing: MissingFile | None = None
    answer: PromptAnswer | None = None
    profiles: tuple[ProfileOrder, ...] = ()

    @property
    def loop(self) -> LoopStatus | None:
        return self.status.loop

    @property
    def alive(self) -> bool:
        return not self.lost and self.status.exit is None and self.failed_at is None

    @property
    def holds(self) -> bool:
        return self.alive and self.loop is not None and self.loop.holds

    @property
    def holds_shard(self) -> bool:
        return self.holds and self.loop is not None and self.loop.sharded

    @property
    def phase(self) -> str:
        return self.loop.phase if self.loop else "starting"


@dataclass
class Disturbance:
    """What interrupted a job, kept until its next step."""

    time: float
    cause: str
    attempt: int


@dataclass
class Restarts:
    total: int = 0
    without_progress: int = 0
    best_step: int = -1
    last_node: str = ""
    last_time: float = 0.0


@dataclass
class Elastic:
    directive: Directive = field(default_factory=Directive)
    broken: list[int] = field(default_factory=list)
    broken_since: float | None = None  # a member says so, and no loss explains it yet
    trained: bool = False
    first_size: int = 0  # the number of ranks that a framework's script was set up for
    since: float = 0.0
    checkpoints: str = ""
    kept_in: str = ""  # the session's folder for them, if the script has named none
    keeps: bool = False  # that folder outlives the job
    write_failed: bool = False  # ever
    unsaved: dict[str, Diagnosis] = field(default_factory=dict)  # failed final writes, by folder
    written: dict[str, int] = field(default_factory=dict)  # steps, by the node that wrote them
    saved: int | None = None  # the steps in the newest checkpoint that outlives its node
    saved_at: float | None = None
    resumed_in: int = 0  # the last attempt that began from a checkpoint
    edits: list[Edit] = field(default_factory=list)
    edit_serial: int = 0  # of the directive that first carried the current edit
    edits_done: int = 0
    interrupted_edit: int = 0
    failed_joins: dict[str, int] = field(default_factory=dict)  # in a row, by node


@dataclass
class JobRecord:
    id: int
    spec: JobSpec
    admitted: bool = False  # it has left the queue
    oldest_beside: int = 0  # of the jobs that ran when it did so, itself included
    share: int = 0  # how many of the session's wanted nodes are its own
    nodes: list[str] = field(default_factory=list)  # that fill its share
    workers: dict[int, WorkerRecord] = field(default_factory=dict)
    attempt: int = 0
    attempt_since: float = 0.0  # or, once it has an outcome, the time of that
    began: float = 0.0  # its first attempt
    ended: float | None = None
    ended_by_limit: bool = False  # on cost or idleness
    waiting: str = ""
    warning: str = ""
    outcome: Outcome | None = None
    done: bool = False  # there is an outcome, and every process is gone
    diagnosis: Diagnosis | None = None
    alarm: Diagnosis | None = None
    setup: AttemptSetup | None = None
    worked: AttemptSetup | None = None  # the last attempt that did
    disturbance: Disturbance | None = None
    awaits_saves_since: float | None = None  # before a planned restart
    restarts: Restarts = field(default_factory=Restarts)
    step: int | None = None
    step_attempt: int = 0
    total_steps: int | None = None
    values: dict[str, float] = field(default_factory=dict)
    elastic: Elastic | None = None
    caution: str = ""  # its ranks repeat this in every attempt, and it is noted once
    results: tuple[str | None, ...] = ()
    profiles: int = 0  # how many have been asked for

    @property
    def fewest_nodes(self) -> int:
        return self.spec.size[0] if self.spec.size else 1

    def active_workers(self) -> list[WorkerRecord]:
        """Those that have not been told to stop, apart from standbys."""
        return [w for w in self.workers.values() if w.stop_within is None and not w.standby]

    def held_nodes(self) -> set[str]:
        """Its own, and those that it has yet to leave."""
        return {*self.nodes, *(worker.node for worker in self.workers.values())}


@dataclass
class ChaosSchedule:
    command: Chaos
    next_at: float
    kills: int = 0


@dataclass
class State:
    spec: SessionSpec
    wanted: int
    capacity: Capacity | None = None
    nodes: dict[str, Node] = field(default_factory=dict)
    jobs: list[JobRecord] = field(default_factory=list)  # by id; all but the archived ones
    jobs_archived: int = 0  # they have finished, and are only in the history
    shared_out: int = 0  # how many nodes the jobs had to share at the last decision
    services: dict[str, Service] = field(default_factory=dict)  # by runtime
    files: Files = field(default_factory=Files)
    chaos: ChaosSchedule | None = None
    nodes_made: int = 0
    workers_made: int = 0
    cut_since: float | None = None  # some nodes cannot reach each other
    unreplaced: int = 0  # wanted nodes that we have given up on
    spares_given_up: int = 0
    boot_failures: int = 0  # in a row
    strikes: dict[str, int] = field(default_factory=dict)  # by host
    set_aside: list[str] = field(default_factory=list)
    suspect_hosts: list[str] = field(default_factory=list)  # those set aside for no known fault
    strays: dict[str, Allocation] = field(default_factory=dict)  # released while out of reach
    problem: str | None = None
    started: bool = False  # it has been whole once
    idle_since: float | None = None
    idle_warned: bool = False
    spent: float = 0.0  # dollars, on nodes that have been released
    cost_warned: bool = False
    debug: bool = False
    stopping: bool = False
    stopped: bool = False

    @property
    def running_jobs(self) -> list[JobRecord]:
        """Those that have left the queue and not finished, oldest first."""
        return [job for job in self.jobs if job.admitted and not job.done]

    @property
    def queued_jobs(self) -> list[JobRecord]:
        return [job for job in self.jobs if not job.admitted and not job.done]

    @property
    def first_job(self) -> JobRecord | None:
        """The oldest that has not finished. One that takes the whole session runs only as this."""
        return next((job for job in self.jobs if not job.done), None)

    @property
    def jobs_made(self) -> int:
        return self.jobs_archived + len(self.jobs)

    @property
    def counters(self) -> tuple[int, ...]:
        """What users and nodes have been told. These must survive a power cut, or they repeat."""
        boots = sum(node.boot for node in self.nodes.values())
        attempts = [each.attempt for each in self.services.values()]
        attempts += (job.attempt for job in self.running_jobs)
        return (self.wanted, self.nodes_made, self.workers_made, self.jobs_made, boots, *attempts)

    @property
    def is_busy(self) -> bool:
        return bool(self.first_job) or any(each.is_busy for each in self.services.values())

    def job(self, id: int) -> JobRecord | None:
        """The job's record, or None once it has been archived."""
        index = bisect.bisect_left(self.jobs, id, key=lambda job: job.id)
        return next((job for job in self.jobs[index : index + 1] if job.id == id), None)

    def job_on(self, node: str) -> JobRecord | None:
        """A node serves one job at a time."""
        for job in self.running_jobs:
            if node in job.nodes or any(worker.node == node for worker in job.workers.values()):
                return job
        return None

    def job_of(self, worker: int) -> JobRecord | None:
        """None for a worker that outlives jobs."""
        return next((job for job in self.jobs if worker in job.workers), None)

    def worker(self, id: int) -> WorkerRecord | None:
        if job := self.job_of(id):
            return job.workers[id]
        tables = (service.all_workers for service in self.services.values())
        return next((workers[id] for workers in tables if id in workers), None)
