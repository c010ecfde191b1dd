"""Cells: code for the ranks' lasting namespaces, and what is said about it on its way."""

from dataclasses import dataclass, field
from typing import Literal

from clustersession.model.orders import Seat

CellKind = Literal["plain", "setup", "background", "push"]


@dataclass(frozen=True)
class Cell:
    source: str  # of a push, the names of its variables
    folder: str
    kind: CellKind = "plain"
    ranks: tuple[int, ...] | None = None
    shows: bool = False  # its last value is displayed, and not sent back
    file: str = ""  # with a push's values
    number: int = 0

    @property
    def name(self) -> str:
        return f"push of {self.source}" if self.kind == "push" else f"cell {self.number}"

    @property
    def is_replayed(self) -> bool:
        return self.kind in ("setup", "push")

    @property
    def may_import(self) -> bool:
        """Whether it needs the folder's modules as they are now."""
        return "import" in self.source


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


@dataclass(frozen=True)
class WantsJob:
    """The cell has come to an elastic loop, or is to run in the background."""

    lacking: tuple[str, ...]  # names that it uses, and that a new rank would not have


@dataclass(frozen=True)
class Prompt:
    number: int
    text: str


@dataclass(frozen=True)
class CellUpdate:
    duty: int
    news: Finished | WantsJob | Prompt
    worker: int = 0  # its agent fills this in


@dataclass(frozen=True)
class CellView:
    """A cell, as the client that follows it sees it."""

    number: int
    ended: bool = False
    reason: str = ""  # what it waits for
    ranks: int = 0  # that run it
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
