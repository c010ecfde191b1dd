"""Messages between the controller and an agent."""

from dataclasses import dataclass

from clustersession.model.orders import NodeOrders
from clustersession.model.records import Record
from clustersession.model.status import NodeStatus


@dataclass(frozen=True)
class Hello:
    epoch: int
    received: int  # the last batch that is stored


@dataclass(frozen=True)
class JobCode:
    """One piece of it. The first comes unasked, ahead of the job's orders."""

    job: int
    code: bytes
    offset: int = 0
    rest: int = 0  # the bytes that follow this piece


@dataclass(frozen=True)
class AskCode:
    """Each piece is asked for, so that the controller holds little, and orders can overtake."""

    job: int
    offset: int


@dataclass(frozen=True)
class ToWorker:
    """A message for one worker, which its agent passes on unread. Only the latest one counts, and
    it is sent again on each new link.
    """

    worker: int
    id: int
    frame: bytes


@dataclass(frozen=True)
class AskStacks:
    id: int
    job: int


@dataclass(frozen=True)
class Ack:
    stored: int


@dataclass(frozen=True)
class Shutdown:
    pass


@dataclass(frozen=True)
class Batch:
    """Records are numbered and kept until acknowledged, so that each is stored exactly once."""

    number: int
    records: tuple[Record, ...]


@dataclass(frozen=True)
class Update:
    """A status overtakes waiting batches; `after` is the last batch that came before it."""

    status: NodeStatus
    after: int


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class Superseded:
    """The agent has heard from a newer controller."""


@dataclass(frozen=True)
class DamagedMessage:
    """The agent got a damaged message, and hears no more on this link."""


ToAgent = Hello | JobCode | NodeOrders | ToWorker | AskStacks | Ack | Shutdown
FromAgent = Batch | Update | Heartbeat | AskCode | Superseded | DamagedMessage
