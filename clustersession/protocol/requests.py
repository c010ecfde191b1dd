"""Messages between a client and the controller: a request, and then its reply."""

from dataclasses import dataclass, field
from typing import Any, Literal

from clustersession.model.checkup import NodeReport
from clustersession.model.commands import Command
from clustersession.model.records import Chunk
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.snapshot import Snapshot
from clustersession.model.specs import JobSpec
from clustersession.model.stacks import Stack
from clustersession.model.trends import Curve


@dataclass(frozen=True)
class Submit:
    id: str  # a repeat of the same id does nothing twice
    command: Command
    code: bytes | None = None
    code_file: str = ""  # in place of large code; it lies in the session's folder


@dataclass(frozen=True)
class Watch:
    """Answered with a snapshot once its version is another, the step is reached, or time is up."""

    version: int | None = None
    step: int | None = None
    seconds: float = 5.0
    job: int = 0  # whose step
    known: int = 0  # a version that the client has; jobs that were archived by then are left out


@dataclass(frozen=True)
class Words:
    """Plain text that a line must hold: one word of each group. Never a pattern, which could
    take the controller any length of time. More lines than these may be sent.
    """

    groups: tuple[tuple[str, ...], ...]
    any_case: bool = False


@dataclass(frozen=True)
class ReadLogs:
    job: int | None = None
    ranks: tuple[int, ...] | None = None
    nodes: tuple[str, ...] | None = None
    cursor: int | None = None  # go on from this chunk
    backwards: bool = False
    cells: bool = False  # the cell workers' output too, and what they displayed
    last: int | None = None  # the chunk to stop at
    role: str | None = None  # `ps` means all of ps/0, ps/1 and so on
    words: Words | None = None


@dataclass(frozen=True)
class ReadTable:
    table: Literal["events", "metrics", "reports", "job_nodes"]
    job: int | None = None
    rank: int | None = None
    cursor: int = 0


@dataclass(frozen=True)
class ReadCurves:
    jobs: tuple[int, ...]
    points: int  # about the most that a curve has
    window: tuple[float, float] | None = None
    only: str | None = None  # One curve of each job: this one or, if none has it, the first.
    most_reported: int = 12
    by_rank: bool = True  # whether points have their spread
    # For "JOB NAME", the level and the number of settled points that the reader has.
    known: dict[str, tuple[int, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class ReadBlob:
    name: str
    offset: int = 0


@dataclass(frozen=True)
class ReadJobSpecs:
    """What each of the session's jobs was asked to run."""


@dataclass(frozen=True)
class TakeStacks:
    job: int


@dataclass(frozen=True)
class Taken:
    stacks: tuple[Stack, ...]


@dataclass(frozen=True)
class Upload:
    source: str
    target: str
    folder: str  # the folder that a relative target lies in
    node: str | None


@dataclass(frozen=True)
class Download:
    source: str
    target: str
    folder: str
    node: str | None


@dataclass(frozen=True)
class Doctor:
    record: bool = False  # whether to add its findings to the timeline


@dataclass(frozen=True)
class OpenShell:
    """After `Done`, the connection is joined to the shell's link."""

    node: str
    folder: str
    argv: tuple[str, ...]
    terminal: str
    size: tuple[int, int] | None


@dataclass(frozen=True)
class OpenTunnel:
    """After `Done`, the connection is joined to a TCP port of that runtime's service."""

    runtime: str
    port: str  # the service's name for it


@dataclass(frozen=True)
class Discard:
    blob: str


Query = ReadLogs | ReadTable | ReadCurves | ReadBlob | ReadJobSpecs
NodeRequest = Upload | Download | Doctor | OpenShell | OpenTunnel | TakeStacks
Request = Submit | Watch | Query | NodeRequest | Discard | RuntimeData


@dataclass(frozen=True)
class Working:
    """Sent now and then while a reply takes long."""


@dataclass(frozen=True)
class Question:
    """Sent before a reply when a login asks the person. The client sends an `Answer`."""

    prompt: str


@dataclass(frozen=True)
class Answer:
    text: str | None  # None where there is nobody to ask


@dataclass(frozen=True)
class Done:
    path: str = ""


@dataclass(frozen=True)
class Checkup:
    reports: tuple[NodeReport, ...]


@dataclass(frozen=True)
class Accepted:
    answer: int  # a new job's or edit's id, or a node's count of restarts
    warning: str = ""


@dataclass(frozen=True)
class Refused:
    message: str
    bad_input: bool = True
    unreachable: bool = False


@dataclass(frozen=True)
class LogPage:
    """A page takes a bounded time to find, so it can be empty although there is more."""

    chunks: tuple[Chunk, ...]
    cursor: int | None
    more: bool
    unfinished: tuple[Chunk, ...] = ()
    newest: int = 0  # the last chunk of all


@dataclass(frozen=True)
class TablePage:
    columns: tuple[str, ...]
    rows: Any
    cursor: int
    more: bool
    thinned: bool = False


@dataclass(frozen=True)
class CurvePage:
    curves: tuple[Curve, ...]
    names: tuple[str, ...]  # all that the jobs have


@dataclass(frozen=True)
class BlobPage:
    data: bytes | None  # None where there is no such blob
    more: bool = False


@dataclass(frozen=True)
class JobSpecs:
    specs: dict[int, JobSpec]


Page = LogPage | TablePage | CurvePage | BlobPage | JobSpecs
Reply = Accepted | Refused | Snapshot | Page | Done | Checkup | Taken | RuntimeData
