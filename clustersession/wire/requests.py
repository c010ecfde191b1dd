"""Messages between a client and the controller: one request and one reply a connection."""

from dataclasses import dataclass
from typing import Any, Literal

from clustersession.model.commands import Command
from clustersession.model.records import Chunk
from clustersession.model.snapshot import Snapshot


@dataclass(frozen=True)
class Submit:
    id: str  # a repeat of the same id does nothing twice
    command: Command
    code: bytes | None = None


@dataclass(frozen=True)
class Watch:
    """Answered with a snapshot once its version is another, the step is reached, or time is up."""

    version: int | None = None
    step: int | None = None
    seconds: float = 5.0


@dataclass(frozen=True)
class ReadLogs:
    job: int | None = None
    ranks: tuple[int, ...] | None = None
    nodes: tuple[str, ...] | None = None
    cursor: int | None = None  # go on from this chunk
    backwards: bool = False


@dataclass(frozen=True)
class ReadTable:
    table: Literal["events", "metrics", "reports"]
    job: int | None = None
    rank: int | None = None
    cursor: int = 0


@dataclass(frozen=True)
class ReadParcel:
    name: str
    offset: int = 0


Query = ReadLogs | ReadTable | ReadParcel
Request = Submit | Watch | Query


@dataclass(frozen=True)
class Accepted:
    answer: int  # a new job's or edit's id, or a node's count of restarts
    snapshot: Snapshot


@dataclass(frozen=True)
class Refused:
    message: str
    bad_input: bool = True


@dataclass(frozen=True)
class LogPage:
    chunks: tuple[Chunk, ...]
    cursor: int | None
    more: bool
    unfinished: tuple[Chunk, ...] = ()


@dataclass(frozen=True)
class TablePage:
    columns: tuple[str, ...]
    rows: Any
    cursor: int
    more: bool


@dataclass(frozen=True)
class ParcelPage:
    data: bytes | None  # None where there is no such parcel
    more: bool = False


Page = LogPage | TablePage | ParcelPage
Reply = Accepted | Refused | Snapshot | Page
