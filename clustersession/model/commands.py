"""What a client can ask for. A command changes what is wanted, and is valid in every state."""

from dataclasses import dataclass

from clustersession.model.specs import JobSpec


@dataclass(frozen=True)
class Scale:
    nodes: int


@dataclass(frozen=True)
class Kill:
    node: str
    replace: bool = False


@dataclass(frozen=True)
class Restart:
    node: str


@dataclass(frozen=True)
class Stop:
    pass


@dataclass(frozen=True)
class Run:
    spec: JobSpec


@dataclass(frozen=True)
class Cancel:
    job: int


@dataclass(frozen=True)
class Pause:
    job: int
    paused: bool


@dataclass(frozen=True)
class Evaluate:
    job: int
    code: str
    shows: bool = False


@dataclass(frozen=True)
class InterruptEdit:
    job: int
    edit: int


@dataclass(frozen=True)
class ResetCells:
    pass


Command = (
    Scale | Kill | Restart | Stop | Run | Cancel | Pause | Evaluate | InterruptEdit | ResetCells
)
