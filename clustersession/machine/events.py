"""What can happen to a session. An event about an earlier boot of a node decides nothing."""

from dataclasses import dataclass

from clustersession.model.records import Progress
from clustersession.model.specs import Allocation
from clustersession.model.status import NodeStatus


@dataclass(frozen=True)
class Allocated:
    node: str
    allocation: Allocation


@dataclass(frozen=True)
class Observed:
    node: str
    boot: int
    status: NodeStatus


@dataclass(frozen=True)
class Heard:
    """The node's link fell silent, or spoke again."""

    node: str
    boot: int
    silent: bool


@dataclass(frozen=True)
class Lost:
    node: str
    boot: int
    reason: str


@dataclass(frozen=True)
class Released:
    node: str
    problem: str | None = None


@dataclass(frozen=True)
class Tick:
    pass


@dataclass(frozen=True)
class Adopted:
    """A new controller has taken over the stored state."""


Event = Allocated | Observed | Heard | Lost | Released | Progress | Tick | Adopted
