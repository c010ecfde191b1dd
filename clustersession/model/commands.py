"""What a client can ask for. A command changes what is wanted, and is valid in every state."""

from dataclasses import dataclass

from clustersession.model.runtime_data import RuntimeData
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
class AnswerPrompt:
    job: int
    number: int  # of a stopped rank's prompt
    line: str


@dataclass(frozen=True)
class TakeProfile:
    job: int
    steps: int
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class StartDebugLog:
    pass


@dataclass(frozen=True)
class Chaos:
    every: float
    count: int | None  # 0 ends the chaos that there is
    seed: int = 0
    spare_head: bool = False


NodeCommand = Scale | Kill | Restart | Stop | Chaos
JobCommand = Run | Cancel | Pause | Evaluate | InterruptEdit | AnswerPrompt | TakeProfile
Command = NodeCommand | JobCommand | StartDebugLog | RuntimeData
