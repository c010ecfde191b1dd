"""Where a rank's main thread is."""

from dataclasses import dataclass, field

from clustersession.model.evidence import RankFacts
from clustersession.model.frames import Collective, Frame, GroupProgress, collective_in, own_frame

FINISHED = "Its script has ended."


@dataclass(frozen=True)
class Stack:
    rank: int
    role: str = ""
    frames: tuple[Frame, ...] = ()  # the outermost first
    collectives: int | None = None  # how many it has begun
    handling: str = ""  # the exception that it is handling
    absence: str = ""  # why there are no frames
    node: str = ""
    pid: int = 0
    nccl_groups: tuple[GroupProgress, ...] = ()
    mpi_call: str = ""  # which has no frame of its own
    bytes_moved: int = 0  # read and written by its process so far
    facts: RankFacts = field(default_factory=RankFacts)

    @property
    def pending(self) -> Collective | None:
        """The NCCL collective that it has begun and not finished, if any."""
        return next((group.pending for group in self.nccl_groups if group.pending), None)

    @property
    def own_frame(self) -> Frame | None:
        return own_frame(self.frames)

    @property
    def has_finished(self) -> bool:
        return self.facts.finished and not self.frames

    @property
    def waits_in(self) -> str:
        """The collective that it is in, if any."""
        return self.pending.kind if self.pending else self.mpi_call or collective_in(self.frames)
