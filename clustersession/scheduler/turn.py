"""One step of the scheduler, and the effects that it asks for.

Workers are not among the effects: each node's orders follow from the state (see `orders`).
"""

from dataclasses import dataclass, field

from clustersession.model.snapshot import JobView, TimelineEvent
from clustersession.scheduler.files_state import CancelTransfer, StartTransfer
from clustersession.scheduler.state import State


@dataclass(frozen=True)
class Allocate:
    node: str


@dataclass(frozen=True)
class Boot:
    """End any earlier agent of the node, then start this one or link to it."""

    node: str
    boot: int


@dataclass(frozen=True)
class Release:
    node: str
    keep_files: bool = False  # they hold results that could not be fetched


@dataclass(frozen=True)
class Archive:
    """A finished job has left the state. The history keeps this view of it."""

    job: JobView


@dataclass(frozen=True)
class RecordNodes:
    """The history keeps what the nodes of each attempt were, since they may not last."""

    job: int
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class RemoveCheckpoints:
    """Those that the session has kept for this job."""

    job: int


@dataclass(frozen=True)
class AnnounceCheckpoints:
    """Say how to go on from the session's checkpoint, if this job of fixed size has left one."""

    job: int


FileEffect = StartTransfer | CancelTransfer | RemoveCheckpoints | AnnounceCheckpoints
Effect = Allocate | Boot | Release | FileEffect | Archive | RecordNodes | TimelineEvent


@dataclass
class Turn:
    state: State
    now: float
    effects: list[Effect] = field(default_factory=list)
    wake_at: float | None = None  # when to send a Tick
    answer: int = 0
    changes_nodes: bool = False  # a user has just asked for that
    is_scaling: bool = False  # and has done so by naming a size
    warning: str = ""  # for the user who sent the command

    def note(
        self, kind: str, message: str, node: str | None = None, job: int | None = None
    ) -> None:
        """What happens to a node is also an event of the job that it serves."""
        if node and job is None and (served := self.state.job_on(node)):
            job = served.id
        self.effects.append(TimelineEvent(self.now, kind, node, message, job))

    def passed(self, deadline: float) -> bool:
        """Whether the deadline has passed. If not, the scheduler is woken when it does."""
        if self.now >= deadline:
            return True
        self.wake_at = deadline if self.wake_at is None else min(self.wake_at, deadline)
        return False
