"""What can happen to a session. An event about an earlier boot of a node decides nothing."""

from dataclasses import dataclass

from clustersession.model.evidence import MissingFile
from clustersession.model.records import Progress
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.snapshot import Diagnosis
from clustersession.model.specs import Allocation, Term
from clustersession.model.stacks import Stack
from clustersession.model.status import NodeStatus
from clustersession.scheduler.files_state import FileEvent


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
class Late:
    """A node that is watched closely has missed a few heartbeats, or has spoken again."""

    node: str
    boot: int
    late: bool


@dataclass(frozen=True)
class Lost:
    node: str
    boot: int | None  # None means the node's present boot
    reason: str
    hopeless: bool = False


@dataclass(frozen=True)
class Released:
    node: str
    problem: str | None = None
    stray: bool = False  # it may still have processes


@dataclass(frozen=True)
class Fenced:
    """Nothing of a stray node runs any more."""

    node: str
    answers: bool


@dataclass(frozen=True)
class Noticed:
    """The provider has news of a node."""

    node: str
    detail: str
    term: Term | None = None


@dataclass(frozen=True)
class Recalled:
    """The provider is about to take the node back."""

    node: str
    ends_at: float
    reason: str


@dataclass(frozen=True)
class Suspended:
    """The provider has stopped the node's processes for a while, or lets them go on."""

    node: str
    suspended: bool


@dataclass(frozen=True)
class Charged:
    """A cost besides the nodes' hourly prices."""

    dollars: float


@dataclass(frozen=True)
class Noted:
    """A message for the timeline. A warning also reaches whoever waits on the job."""

    kind: str
    message: str
    node: str | None = None
    job: int | None = None
    warning: bool = False


@dataclass(frozen=True)
class Calmed:
    """What a job was warned of has passed."""

    job: int
    warning: str


@dataclass(frozen=True)
class Alarmed:
    job: int
    attempt: int
    diagnosis: Diagnosis | None  # None ends the alarm
    overdue: bool = False  # a hang has outlasted the job's hang_timeout


@dataclass(frozen=True)
class Inspected:
    job: int
    attempt: int
    stacks: tuple[Stack, ...]


@dataclass(frozen=True)
class FileMissed:
    """A worker has failed for a file that was not copied to its node."""

    job: int
    worker: int
    file: MissingFile


@dataclass(frozen=True)
class Tick:
    pass


@dataclass(frozen=True)
class Adopted:
    """A new controller has taken over the stored state."""


NodeEvent = Allocated | Observed | Heard | Late | Lost | Released | Noticed | Recalled | Suspended
WatchEvent = Calmed | Alarmed | Inspected | FileMissed
OwnEvent = Fenced | Charged | Tick | Adopted
Event = NodeEvent | WatchEvent | OwnEvent | FileEvent | Progress | Noted | RuntimeData
