"""The messages of a page. `labextension/src/protocol.ts` is generated from these."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from clustersession.diagnosis.health import Trouble
from clustersession.model.metrics import Metric
from clustersession.model.offers import Offer
from clustersession.model.snapshot import (
    JobState,
    NodeState,
    ServiceView,
    SessionState,
    StoppedRank,
)
from clustersession.model.trends import Curve


@dataclass(frozen=True)
class Target:
    name: str
    id: str  # This tells it apart from a later session of that name.


@dataclass(frozen=True)
class CurvesSubscription:
    jobs: tuple[int, ...]
    points: int
    window: tuple[float, float] | None  # None is the whole run, with live updates.
    last: float | None  # If given, only this many of the latest seconds.
    only: str | None  # One value, without its ranks. If no job has it, their first.


@dataclass(frozen=True)
class LogsSubscription:
    job: int | None
    ranks: str
    node: str
    search: str


@dataclass(frozen=True)
class Subscription:
    """All the updates that a page wants. It replaces the one before, and may be repeated."""

    listing: bool
    session: Target | None
    job: int | None  # None is the one at work, or else the latest. 0 is the cells.
    curves: CurvesSubscription | None
    logs: LogsSubscription | None


@dataclass(frozen=True)
class Action:
    id: int
    clicked: float  # the page's estimate of our clock
    session: Target
    verb: Literal["kill", "restart", "scale", "pause", "resume", "cancel", "stop"]
    subject: str  # a node, a number of nodes, or a job


@dataclass(frozen=True)
class Start:
    id: int
    clicked: float
    choice: str
    fields: dict[str, str]


@dataclass(frozen=True)
class AskOffers:
    id: int
    clicked: float
    choice: str
    fields: dict[str, str]


@dataclass(frozen=True)
class AskRunForm:
    id: int
    clicked: float
    session: Target
    like: int | None  # the job to run again


@dataclass(frozen=True)
class RunScript:
    id: int
    clicked: float
    session: Target
    like: int | None
    fields: dict[str, str]


@dataclass(frozen=True)
class RecordProfile:
    id: int
    clicked: float
    session: Target
    job: int
    steps: str


@dataclass(frozen=True)
class Debug:
    """A line for the prompt of this number."""

    id: int
    clicked: float
    session: Target
    job: int
    rank: int
    number: int
    line: str


@dataclass(frozen=True)
class Reply:
    id: int
    text: str | None


Request = Action | Start | AskOffers | AskRunForm | RunScript | RecordProfile | Debug
FromPage = Subscription | Request | Reply


@dataclass(frozen=True)
class ServerTime:
    time: float
    roots: tuple[str, ...]  # the ways to spell the folder that Jupyter serves, each with its "/"


@dataclass(frozen=True)
class ListedSession:
    session: Target
    provider: str
    live: bool


@dataclass(frozen=True)
class Field:
    name: str
    label: str
    hint: str
    kind: Literal["text", "number", "switch", "choice"] = "text"
    main: bool = False  # shown before the form is unfolded
    help: str = ""
    checked: bool = False  # a switch's default
    value: str = ""  # what it holds at first
    suggestions: tuple[str, ...] = ()  # of a choice, all that it can be


@dataclass(frozen=True)
class Choice:
    name: str
    title: str
    fields: tuple[Field, ...]
    has_offers: bool = False


@dataclass(frozen=True)
class Listing:
    sessions: tuple[ListedSession, ...]
    choices: tuple[Choice, ...]
    problem: str | None  # an error in the profiles file
    program: str  # how a terminal on the server runs our command line


@dataclass(frozen=True)
class NodeRow:
    node: str
    state: NodeState
    host: str | None
    detail: str
    hardware: str
    blamed: bool
    job: int | None
    ranks: str  # in words, for the question before a kill


@dataclass(frozen=True)
class Nodes:
    """Worst first."""

    session: str
    rows: tuple[NodeRow, ...]


@dataclass(frozen=True)
class JobRow:
    id: int
    name: str
    args: str
    state: JobState
    queue_position: int | None
    step: int | None
    values: tuple[tuple[str, str], ...]  # the latest that it reported, as text
    began: float | None
    ended: float | None


@dataclass(frozen=True)
class Jobs:
    """All of them, oldest first. Only those that have ended have their step and values."""

    session: str
    rows: tuple[JobRow, ...]


@dataclass(frozen=True)
class JobSummary(JobRow):
    attempt: int
    elastic: bool
    pause_wanted: bool
    reason: str
    nodes: tuple[str, ...]
    breakpoints: tuple[StoppedRank, ...]
    total_steps: int | None
    seconds_left: float | None
    checkpoint_step: int | None
    checkpoint_age: float | None
    earlier: str  # a failure that it has recovered from
    evidence: str


# Rank, node, state, CPU %, GPU %, memory in MB, step time in ms and role: a row, to keep 512 small.
RankRow = tuple[int, str, str, int | None, int | None, int | None, float | None, str]


@dataclass(frozen=True)
class Overview:
    session: str
    provider: str
    state: SessionState
    wanted_nodes: int
    live_ranks: int
    wanted_ranks: int | None  # unknown until a node has said how many it has
    seconds_left: float | None
    trouble: Trouble | None
    job: JobSummary | None
    running: tuple[JobSummary, ...]  # whichever job is shown
    has_cells: bool
    ranks: tuple[RankRow, ...]  # of the job that is shown
    cost: str
    services: tuple[ServiceView, ...]


@dataclass(frozen=True)
class EventRow:
    time: float
    kind: str
    node: str | None
    message: str
    routine: bool
    took: float | None  # a recovery's seconds


@dataclass(frozen=True)
class Events:
    session: str
    fresh: bool  # Here and below, fresh data replaces what the page has.
    rows: tuple[EventRow, ...]


@dataclass(frozen=True)
class Mark:
    job: int
    time: float
    kind: Literal["kill", "rescale", "pause", "resume", "breakpoint", "checkpoint"]


@dataclass(frozen=True)
class Curves:
    session: str
    curves: tuple[Curve, ...]  # Each goes on from the points that it says the page has kept.
    names: tuple[str, ...]  # of all the jobs' curves
    metrics: tuple[Metric, ...]
    marks: tuple[Mark, ...] | None  # None if they have not changed


@dataclass(frozen=True)
class LogRow:
    """A row whose id the page has replaces that one."""

    id: int
    time: float
    stream: str
    ranks: str
    node: str  # empty where there are several
    repeats: int  # the most on any one rank
    text: str
    lines: int = 0  # how many it stands for


@dataclass(frozen=True)
class Logs:
    session: str
    fresh: bool
    rows: tuple[LogRow, ...]
    unfinished: tuple[LogRow, ...]
    problem: str | None = None  # an error in the filter
    lines: int = 0  # how many pass the filter
    has_more: bool = False  # Not all of them were counted.


@dataclass(frozen=True)
class Summary:
    """For a saved notebook."""

    session: str
    text: str
    html: str


@dataclass(frozen=True)
class Unavailable:
    session: str
    message: str
    unknown: bool  # there is no such session here


@dataclass(frozen=True)
class ProfileRow:
    rank: int
    name: str
    device: str
    calls: int
    self_ms: float
    total_ms: float
    percent: float


@dataclass(frozen=True)
class ProfileResult:
    steps: int
    rows: tuple[ProfileRow, ...]
    trace: str  # its path
    key: str  # to download it


@dataclass(frozen=True)
class Outcome:
    id: int
    error: str | None = None
    field: str | None = None  # the form's field that the error is about
    started: Target | None = None
    offers: tuple[Offer, ...] = ()
    fields: tuple[Field, ...] = ()
    job: int | None = None  # that was submitted
    profile: ProfileResult | None = None


@dataclass(frozen=True)
class LoginPrompt:
    id: int
    prompt: str


ToPage = (
    ServerTime
    | Listing
    | Nodes
    | Jobs
    | Overview
    | Events
    | Curves
    | Logs
    | Summary
    | Unavailable
    | Outcome
    | LoginPrompt
)
Send = Callable[[ToPage], None]
