"""What a node observes. Like orders, a status is always the whole state."""

from dataclasses import dataclass, field
from typing import Literal, TypeVar

from clustersession.model.debugging import Breakpoint
from clustersession.model.evidence import RankFacts, TrainingFacts
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.vitals import Vitals

D = TypeVar("D", bound=RuntimeData)


@dataclass(frozen=True)
class Interface:
    name: str
    address: str


@dataclass(frozen=True)
class Facts:
    host: str
    identity: str  # of this boot of this node, among all sessions
    interfaces: tuple[Interface, ...]  # the most promising first
    probe_port: int
    pid: int
    folder: str
    cpus: int
    cpu_pool: str  # equal for nodes that run on the same CPUs
    gpus: int
    ranks: int


LoopPhase = Literal[
    "waiting",  # for a seat
    "forming",
    "training",
    "paused",
    "broken",  # a collective failed
    "stuck",  # in a collective of a broken attempt, past the deadline
    "stopping",  # loop.stop() was called here, but not on every rank
    "outside",  # the loop is over, and the script goes on
    "saving",  # a last checkpoint, before it leaves
    "left",  # on orders; it waits to be stopped
]


@dataclass(frozen=True)
class LoopStatus:
    phase: LoopPhase
    attempt: int = 0
    rank: int = 0
    world_size: int = 0
    holds: bool = False
    serial: int = 0  # of the last directive that it obeyed
    checkpoints: str = ""  # their folder, if any; relative where it lies in the job's own
    saved: int | None = None  # steps in the newest checkpoint that it wrote
    kept_in: str = ""  # the session's folder for them, if the script has named none
    save_error: str = ""  # why its last write failed
    save_was_final: bool = False  # that write was at the loop's end, or before leaving
    resumed: int | None = None  # steps in the checkpoint that this attempt started from
    error: str = ""
    warning: str = ""
    total_steps: int | None = None  # when its present pass ends
    sharded: bool = False  # it holds a part of the state, which the other ranks may lack
    shortage: str = ""  # why the memory of this attempt's ranks is not enough
    must_restart: bool = False  # all ranks must run their script again, up to the checkpoint
    first_size: int = 0  # the number of ranks that a framework's script was set up for


@dataclass(frozen=True)
class WorkerStatus:
    id: int
    pid: int | None = None
    warm: bool = False
    raised: str | None = None  # an uncaught exception's traceback, before the process ends
    refusal: str | None = None  # why it could not be started
    caution: str = ""  # what its script has said about how the job runs
    returned: bool = False  # its function's result is on its way
    exit: int | None = None  # negative for a signal
    frozen: bool = False  # it was found stopped, and so we killed it
    saving: bool | None = None  # while its order asks
    gone: bool = False  # its whole tree is verified dead
    tail: str = ""  # the end of its stderr, once it has failed
    vitals: Vitals | None = None  # also only once it has failed
    facts: RankFacts | None = None  # once its script has ended
    training: TrainingFacts | None = None
    lost_files: bool = False  # it failed after a cleaner had been at its copy of the job's folder
    loop: LoopStatus | None = None
    breakpoint: Breakpoint | None = None
    details: RuntimeData | None = None  # from the runtime's node side

    def details_as(self, kind: type[D]) -> D:
        """Until the node has sent any, the details are that class's defaults."""
        return self.details if isinstance(self.details, kind) else kind()


@dataclass(frozen=True)
class NodeStatus:
    facts: Facts
    ready: bool
    ports: tuple[int, ...] = ()  # reserved for stores
    workers: tuple[WorkerStatus, ...] = ()
    # By a peer's identity and address: whether it answers there.
    reach: dict[str, dict[str, bool]] = field(default_factory=dict)
    problem: str | None = None  # why this node can never be ready
    has_notice: bool = False  # All of its processes were sent SIGTERM.
    frozen_peers: tuple[str, ...] = ()  # whose host accepts a probe, and whose agent says nothing


@dataclass(frozen=True)
class Split:
    """The seconds of one step of an elastic loop."""

    data: float
    compute: float
    wait: float
