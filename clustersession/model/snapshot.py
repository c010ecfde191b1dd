"""The one picture of a session that every front end shows.

An ended session's last snapshot is stored, so a new field needs a default.
"""

from dataclasses import dataclass, field
from typing import Literal

from clustersession.model.metrics import Load
from clustersession.model.orders import NO_JOB
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.status import Split
from clustersession.model.words import printable

SessionState = Literal["starting", "ready", "changing", "stopping", "stopped", "unreachable"]
NodeState = Literal[
    "requested", "booting", "ready", "spare", "unreachable", "draining", "releasing"
]
JobState = Literal[
    "pending", "running", "recovering", "waiting", "paused", "succeeded", "failed", "cancelled"
]
Certainty = Literal["certain", "likely", "unsure"]
ENDED: tuple[JobState, ...] = ("succeeded", "failed", "cancelled")
# Kinds of event that whoever follows a job is spared.
ROUTINE = ("node_requested", "node_ready", "node_released", "job_submitted", "job_failed")
_NO_LOAD = Load()


@dataclass(frozen=True)
class Diagnosis:
    """The first cause of a failure, a hang or a slow step.

    Args:
        kind: Such as "exception", "host_oom", "hang" or "straggler".
        rank: The rank where it began, or None if the evidence names none.
        node: The node where it began, or None.
        summary: What happened, in a sentence or two.
        evidence: The rank's load just before, and its traceback, last lines or stack.
        advice: What to try.
        exit_code: The rank's exit status, which is negative for a signal.
        certainty: "certain" where the cause was seen, "likely" where it is inferred, and "unsure"
            where the evidence shows none.
    """

    kind: str
    rank: int | None
    node: str | None
    summary: str
    evidence: str = ""
    advice: str = ""
    exit_code: int | None = None  # of the rank; negative for a signal
    certainty: Certainty = "certain"

    def __str__(self) -> str:
        doubt = "This cause is likely, but not proven." if self.certainty == "likely" else ""
        parts = (self.summary, doubt, self.evidence, self.advice)
        return printable("\n".join(filter(None, parts)))


@dataclass(frozen=True)
class TimelineEvent:
    """One line of the session's timeline."""

    time: float
    kind: str
    node: str | None
    message: str
    job: int | None = None


@dataclass(frozen=True)
class NodeView:
    node: str
    state: NodeState
    host: str | None = None
    address: str | None = None
    cpus: int | None = None
    gpus: int | None = None
    pid: int | None = None
    restarts: int = 0
    detail: str = ""  # what it waits for, such as the queue's reason
    ends_at: float | None = None  # of its allocation
    hourly_price: float | None = None
    job: int | None = None  # that it serves


@dataclass(frozen=True)
class RankView:
    job: int
    attempt: int
    rank: int
    node: str
    pid: int
    state: str
    warm: bool
    step: int | None = None
    load: Load = _NO_LOAD
    values: dict[str, float] = field(default_factory=dict)
    step_seconds: float | None = None
    role: str = ""
    split: Split | None = None


@dataclass(frozen=True)
class StoppedRank:
    """A rank that is in the debugger."""

    rank: int
    node: str
    number: int  # of its prompt
    file: str
    line: int
    function: str
    prompt: str  # empty while a command such as `next` runs
    output: str  # what the debugger has printed since the last command

    @property
    def place(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}"


@dataclass(frozen=True)
class JobView:
    id: int
    name: str
    state: JobState
    attempt: int
    reason: str = ""  # what it waits for
    warning: str = ""
    step: int | None = None
    elastic: bool = False
    pause_wanted: bool = False
    checkpoint_step: int | None = None
    diagnosis: Diagnosis | None = None
    results: tuple[str | None, ...] = ()  # each rank's blob; None where it returns nothing
    edit: int = 0  # the last edit that every rank has run
    checkpoint_time: float | None = None
    total_steps: int | None = None
    disturbed_by: str = ""  # until its next step
    values: dict[str, float] = field(default_factory=dict)  # reported with its latest step
    alarm: Diagnosis | None = None  # a hang or a straggler, while it lasts
    args: str = ""
    nodes: tuple[str, ...] = ()  # those that it has now
    queue_position: int | None = None  # 1 is next
    wanted_ranks: int | None = None
    began: float | None = None
    ended: float | None = None
    breakpoints: tuple[StoppedRank, ...] = ()

    @property
    def why(self) -> Diagnosis | None:
        return self.diagnosis if self.state == "failed" else self.alarm or self.diagnosis


@dataclass(frozen=True)
class Cost:
    hourly: float
    spent: float
    as_of: float
    limit: float | None = None

    def at(self, now: float) -> float:
        return self.spent + self.hourly * max(0.0, now - self.as_of) / 3600

    def in_words(self, now: float) -> str:
        limit = "" if self.limit is None else f" of ${self.limit:.2f}"
        return f"${self.hourly:.2f} an hour, ${self.at(now):.2f}{limit} so far"


@dataclass(frozen=True)
class ServiceView:
    """A cluster that a runtime keeps on the nodes, in the words that front ends show."""

    title: str
    state: Literal["starting", "ready", "failed"]
    size: str = ""  # such as "3 nodes, with its head on node-0"
    reason: str = ""  # what it waits for, or why it failed
    usage: tuple[str, ...] = ()
    warning: str = ""
    dashboard: str = ""  # a URL
    on_kill: str = ""  # what the loss of a node means for the running job, if that uses the service


@dataclass(frozen=True)
class Snapshot:
    name: str
    provider: str
    state: SessionState
    wanted: int
    nodes: tuple[NodeView, ...] = ()
    ranks: tuple[RankView, ...] = ()
    jobs: tuple[JobView, ...] = ()
    problem: str | None = None  # why the wanted nodes will not come
    version: int = 0
    wanted_ranks: int | None = None
    cost: Cost | None = None
    services: tuple[ServiceView, ...] = ()
    details: dict[str, RuntimeData] = field(default_factory=dict)  # for each runtime's client side
    idle_stop_at: float | None = None  # once it has been warned of
    left_behind: tuple[str, ...] = ()  # results that could not be fetched, and where they are

    @property
    def running_jobs(self) -> list[JobView]:
        """Those that have left the queue and not ended, oldest first."""
        return [job for job in self.jobs if job.state not in ENDED and job.queue_position is None]

    @property
    def at_work(self) -> list[RankView]:
        """The jobs' ranks or, where there are none, those that outlive jobs."""
        return [rank for rank in self.ranks if rank.job != NO_JOB] or list(self.ranks)
