"""Cells: code for the ranks' lasting namespaces, and what is said about it on its way."""

from dataclasses import dataclass, field
from typing import Literal

from clustersession.model.orders import Seat
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.specs import Source
from clustersession.protocol.requests import LogPage

CellKind = Literal["plain", "setup", "background", "push", "pull"]


@dataclass(frozen=True)
class Cell:
    source: str  # for a push, the names of its variables
    folder: str
    kind: CellKind = "plain"
    ranks: tuple[int, ...] | None = None
    shows: bool = False  # its last value is displayed, and not sent back
    file: str = ""  # where a push's values are
    number: int = 0  # in its session
    shown_number: int = 0  # the notebook's, where it comes from one
    repeats: int = 0  # earlier cells that were shown with that number, as before a kernel's restart
    home: str = ""  # the client's folder, where `folder` is a node's copy of it
    modules: tuple[Source, ...] = ()  # the user's own, unless the ranks have them as they are

    @property
    def name(self) -> str:
        """Its source is listed under this in tracebacks, so no other cell has the same."""
        if self.kind == "push":
            return f"push of {self.source}"
        if self.kind == "pull":
            return "pull"
        return f"cell {self.shown_number}" + (f" ({self.repeats + 1})" if self.repeats else "")

    @property
    def moves_variables(self) -> bool:
        return self.kind in ("push", "pull")

    @property
    def is_replayed(self) -> bool:
        return self.kind in ("setup", "push")

    @property
    def may_import(self) -> bool:
        """Whether it needs the folder's modules as they are now."""
        return "import" in self.source or bool(self.modules)


@dataclass(frozen=True)
class Replay:
    """What a new worker runs first. It has no seat yet, and is told where it will probably sit."""

    cells: tuple[Cell, ...]
    rank: int
    world_size: int


@dataclass(frozen=True)
class Regroup:
    seat: Seat
    interface: str


@dataclass(frozen=True)
class Assignment:
    """All that is wanted of one cell worker. It does the task once, however often this comes."""

    id: int
    task: Replay | Regroup | Cell
    halts: int = 0  # each new one frees it from its collectives, and interrupts it
    patience: float = 0.0  # between those two
    # By process group: a member that is through the cell, and its count of collectives.
    finished_peers: dict[str, tuple[int, int]] | None = None
    answered: int = 0  # the last prompt
    answer: str | None = None


@dataclass(frozen=True)
class Finished:
    error: str = ""
    echo: bool = False  # the error only follows from a halt, or from another rank's failure
    value: bytes | None = None  # pickled
    blob: str | None = None  # in place of a large value
    collectives: dict[str, int] | None = None  # so far, by process group; None without a sound one
    sent: int = 0  # its sends, less its receives
    imported: tuple[Source, ...] = ()  # the user's own modules, which no cell has brought


@dataclass(frozen=True)
class WantsJob:
    """The cell has come to an elastic loop, or is to run in the background."""

    lacking: tuple[str, ...]  # names that it uses, and that a new rank would not have
    imported: tuple[Source, ...] = ()


@dataclass(frozen=True)
class Prompt:
    number: int
    text: str


@dataclass(frozen=True)
class CellUpdate(RuntimeData):
    assignment: int
    news: Finished | WantsJob | Prompt
    worker: int = 0  # its agent fills this in


@dataclass(frozen=True)
class CellView:
    """A cell, as the client that follows it sees it."""

    number: int  # as it is shown
    jobs_before: int = 0  # how many the session had had when it began
    ended: bool = False
    reason: str = ""  # what it waits for
    ranks: int = 0  # how many run it
    job: int | None = None
    prompts: dict[int, Prompt] = field(default_factory=dict)  # by rank
    refusal: str | None = None
    interrupted: bool = False
    errors: dict[int, str] = field(default_factory=dict)
    results: tuple[Finished, ...] | None = None  # in rank order; they are not stored


def lacking_warning(names: tuple[str, ...]) -> str:
    return (
        f"Warning: a new rank would lack {', '.join(names)}, or have an older value. It gets only "
        "what is pushed, or made in this cell or in a --setup cell."
    )


def value_blob(rank: int, cell: int) -> str:
    return f"value-{cell}-{rank}"


@dataclass(frozen=True)
class CellWorkerConfig(RuntimeData):
    """The order is for a cell worker."""


@dataclass(frozen=True)
class CellRankConfig(RuntimeData):
    """The order is for a rank of a cell's job, which runs in the process of this cell worker."""

    inside: int


@dataclass(frozen=True)
class CellJobOptions(RuntimeData):
    begun_in: tuple[int, ...]  # the cell workers that were running the cell, in rank order


@dataclass(frozen=True)
class CellsView(RuntimeData):
    running: int | None = None  # a cell that is not a job
    is_latest: bool = False  # a cell is the work that is running, or that began last


# Between a cell worker and its agent.


@dataclass(frozen=True)
class Listening(RuntimeData):
    """The cell worker's assignments are to come over this connection."""


@dataclass(frozen=True)
class Show(RuntimeData):
    line: bytes  # a Shown


@dataclass(frozen=True)
class JobAssignment:
    """The cell worker is to act as a rank of a job, and to use that rank's folder."""

    worker: int  # the rank's id
    folder: str
    env: dict[str, str]
    under_way: bool  # the job is the run of that cell that has already begun there
    evicted: bool = False


@dataclass(frozen=True)
class JobEnded(RuntimeData):
    exit: int


# From the controller side to the scheduler.


@dataclass(frozen=True)
class CellsWanted(RuntimeData):
    pass


@dataclass(frozen=True)
class Replayed(RuntimeData):
    """The worker has replayed the pushes and setup cells."""

    worker: int


@dataclass(frozen=True)
class Reseat(RuntimeData):
    """The cell workers need a new process group."""


@dataclass(frozen=True)
class CellWaiting(RuntimeData):
    waiting: bool  # for its ranks to start


@dataclass(frozen=True)
class CellRunning(RuntimeData):
    cell: int | None  # None when it has ended


@dataclass(frozen=True)
class CellBecameJob(RuntimeData):
    cell: int
    folder: str
    workers: tuple[int, ...]


# From a client.


@dataclass(frozen=True)
class ResetCells(RuntimeData):
    pass


@dataclass(frozen=True)
class RunCell(RuntimeData):
    id: str  # a repeat of the same id runs nothing twice
    cell: Cell


@dataclass(frozen=True)
class FollowCell(RuntimeData):
    """Like the other requests about a cell, it is answered at the cell's end, or in a moment."""

    id: str | None  # None is the one that runs, or else the latest that is no push or pull
    cursor: int | None = None


@dataclass(frozen=True)
class HaltCell(RuntimeData):
    id: str


@dataclass(frozen=True)
class AnswerCell(RuntimeData):
    id: str
    rank: int
    prompt: int
    text: str | None  # None where there is nobody to ask


@dataclass(frozen=True)
class CellPage(RuntimeData):
    id: str
    view: CellView
    output: LogPage


CellRequest = RunCell | FollowCell | HaltCell | AnswerCell
