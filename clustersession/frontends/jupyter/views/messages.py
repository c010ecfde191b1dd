"""The messages of a page. `labextension/src/protocol.ts` is generated from these."""

from dataclasses import dataclass
from typing import Literal

from clustersession.diagnosis.health import Trouble
from clustersession.model.snapshot import JobState, NodeState, ServiceView, SessionState
from clustersession.model.trends import Point


@dataclass(frozen=True)
class Target:
    name: str
    id: str  # which tells it from a later session of that name


@dataclass(frozen=True)
class TrendsWish:
    job: int | None
    points: int
    window: tuple[float, float] | None  # None is all of it, and what comes
    last: float | None  # only so many seconds of that


@dataclass(frozen=True)
class LogsWish:
    job: int | None
    ranks: str
    node: str
    search: str


@dataclass(frozen=True)
class Wish:
    """All that a page wants to be kept told of. It may come again."""

    listing: bool
    session: Target | None
    job: int | None  # None is the one that runs, or else the latest
    trends: TrendsWish | None
    logs: LogsWish | None


@dataclass(frozen=True)
class Act:
    id: int
    clicked: float  # by our clock, as the page reckons it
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
class Reply:
    id: int
    text: str | None


FromPage = Wish | Act | Start | Reply


@dataclass(frozen=True)
class Beat:
    time: float


@dataclass(frozen=True)
class Listed:
    session: Target
    provider: str
    live: bool


@dataclass(frozen=True)
class Field:
    name: str
    label: str
    hint: str
    kind: Literal["text", "number", "switch"] = "text"
    main: bool = False  # shown before the form is unfolded
    help: str = ""
    checked: bool = False  # a switch's default


@dataclass(frozen=True)
class Choice:
    name: str
    title: str
    fields: tuple[Field, ...]


@dataclass(frozen=True)
class Listing:
    sessions: tuple[Listed, ...]
    choices: tuple[Choice, ...]
    problem: str | None  # with the profiles
    program: str  # how a terminal on the server runs our command line


@dataclass(frozen=True)
class NodeRow:
    node: str
    state: NodeState
    host: str | None
    detail: str
    hardware: str
    blamed: bool


@dataclass(frozen=True)
class Nodes:
    """Worst first."""

    session: str
    rows: tuple[NodeRow, ...]


@dataclass(frozen=True)
class JobCard:
    id: int
    name: str
    state: JobState
    attempt: int
    elastic: bool
    pause_wanted: bool
    reason: str
    step: int | None
    total_steps: int | None
    seconds_left: float | None
    checkpoint_step: int | None
    checkpoint_age: float | None
    earlier: str  # the failure that it has got over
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
    job: JobCard | None
    running: JobCard | None  # which the buttons affect, whichever job is shown
    ranks: tuple[RankRow, ...]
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
    fresh: bool  # in place of what the page has, here and below
    rows: tuple[EventRow, ...]


@dataclass(frozen=True)
class Points:
    session: str
    fresh: bool
    points: tuple[Point, ...]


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


@dataclass(frozen=True)
class Logs:
    session: str
    fresh: bool
    rows: tuple[LogRow, ...]
    unfinished: tuple[LogRow, ...]
    problem: str | None = None  # with the filter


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
class Outcome:
    id: int
    error: str | None = None
    field: str | None = None  # of the form, that the error is about
    started: Target | None = None


@dataclass(frozen=True)
class LoginPrompt:
    id: int
    prompt: str


ToPage = (
    Beat
    | Listing
    | Nodes
    | Overview
    | Events
    | Points
    | Logs
    | Summary
    | Unavailable
    | Outcome
    | LoginPrompt
)
