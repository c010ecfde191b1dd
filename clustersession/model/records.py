"""What streams from the ranks into history, bypassing the scheduler."""

from dataclasses import dataclass, field
from typing import Literal

from clustersession.model.metrics import Load
from clustersession.model.orders import Label
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.stacks import Stack
from clustersession.model.status import Split
from clustersession.model.vitals import Memory

Stream = Literal["stdout", "stderr", "notice", "shown"]


@dataclass(frozen=True)
class Output:
    """Whole lines of one stream, and the unfinished line after them, such as a progress bar."""

    time: float
    worker: int
    label: Label
    stream: Stream
    lines: bytes
    unfinished: bytes = b""


@dataclass(frozen=True)
class Reports:
    """Lines of JSON, each a Report, as the rank wrote them."""

    label: Label
    lines: bytes


@dataclass(frozen=True)
class Report:
    time: float
    attempt: int
    step: int | None
    rank: int
    world_size: int
    values: dict[str, float]
    split: Split | None = None  # of the step before


@dataclass(frozen=True)
class Sample:
    time: float
    label: Label
    load: Load


@dataclass(frozen=True)
class Blob:
    """A piece of a value on its way from a rank to a client."""

    name: str
    offset: int
    size: int  # of the whole value
    data: bytes


@dataclass(frozen=True)
class Pressure:
    """A rank's memory is heading for its limit."""

    label: Label
    memory: Memory


@dataclass(frozen=True)
class StackReply:
    id: int
    stacks: tuple[Stack, ...]


@dataclass(frozen=True)
class DebugLine:
    """From the agent's own debug log."""

    text: str


Record = Output | Reports | Sample | Blob | Pressure | StackReply | DebugLine | RuntimeData


@dataclass(frozen=True)
class Chunk:
    """Stored lines, as a client reads them. An unfinished line has the id 0."""

    id: int
    time: float
    label: Label
    node: str
    stream: Stream
    lines: bytes


@dataclass(frozen=True)
class Progress:
    """The steps that an attempt has reported so far."""

    job: int
    attempt: int
    first_step: int
    first_time: float
    step: int
    values: dict[str, float] = field(default_factory=dict)  # reported with it


def code_blob(job: int) -> str:
    return f"code-{job}"


def result_blob(worker: int) -> str:
    return f"result-{worker}"


def edit_blob(job: int, edit: int) -> str:
    return f"edit-{job}-{edit}"
