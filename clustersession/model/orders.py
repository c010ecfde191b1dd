"""What the controller wants of a node.

Orders are the whole wanted state, not a change to it. Sending them again is harmless, so a link
that was dropped or a controller that was replaced needs no replay.
"""

from dataclasses import dataclass, field
from typing import Literal

from clustersession.model.debugging import ProfileOrder, PromptAnswer
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.specs import Allocation, Program

NO_RANK = -1
NO_JOB = 0  # in tables, the job of workers that outlive jobs
# Set in the environment of a node whose provider gives notice with a SIGTERM to every process.
SIGTERM_IS_NOTICE = "CLUSTERSESSION_SIGTERM_IS_NOTICE"
# A server is a rank whose end the job does not wait for. A helper, such as mpirun, has no rank.
ProcessKind = Literal["rank", "server", "helper"]


@dataclass(frozen=True)
class Label:
    """Whose output or load this is."""

    job: int
    attempt: int
    rank: int
    role: str = field(default="", compare=False)  # such as ps/0, or the name of a task
    pid: int = 0  # of a process that a runtime started by itself, which may have no rank


@dataclass(frozen=True)
class Seat:
    """A worker's place in one attempt."""

    attempt: int
    rank: int
    world_size: int
    address: str  # of the attempt's store, which rank 0 hosts
    port: int


@dataclass(frozen=True)
class Placement:
    """Where a worker stood when it was started."""

    seat: Seat
    local_rank: int
    local_world_size: int
    node_rank: int
    nodes: int
    threads: int
    role: str = ""
    kind: ProcessKind = "rank"
    crowded: bool = False  # there are more ranks than CPUs


@dataclass(frozen=True)
class Edit:
    """Code for every rank of an elastic loop to run at one step boundary."""

    id: int
    code: str
    shows: bool = False  # its output and its displayed value come back, and not the value itself


@dataclass(frozen=True)
class Directive:
    """What all ranks of an elastic loop do together. `serial` grows with every change."""

    serial: int = 0
    dissolved: int = 0  # attempts up to this one end at their next step boundary
    save: bool = False  # write a checkpoint first
    paused: bool = False
    edit: Edit | None = None


@dataclass(frozen=True)
class LoopOrder:
    """What one worker's elastic loop is told."""

    directive: Directive = field(default_factory=Directive)
    seat: Seat | None = None
    broken: tuple[int, ...] = ()  # attempts that lost a member
    addresses: tuple[str, ...] = ()  # of the session's nodes, unless they are very many
    leave: bool = False
    must_save: bool = False  # the job goes on, so it may not leave if its checkpoint fails
    trained: bool = False  # there was a state once, so starting afresh would lose work
    interface: str = ""  # for the next attempt's connections
    save_at: float | None = None  # when to checkpoint unasked, as the allocation ends soon
    interrupted_edit: int = 0


@dataclass(frozen=True)
class WorkerOrder:
    id: int
    label: Label
    program: Program
    env: dict[str, str] = field(repr=False)  # the runtime's variables
    local_rank: int
    threads: int
    stop_within: float | None = None  # seconds from `signal` to SIGKILL
    loop_order: LoopOrder | None = None
    signal: str = "SIGTERM"
    interface: str = ""
    staging: bool = False  # it must not start yet, since its files are on their way
    refusal: str | None = None  # why they will not come
    watch_saves: bool = False  # it is about to be stopped, so report whether it is saving
    waits_for: str = ""  # what its runtime holds it back for
    config: RuntimeData | None = None  # for the runtime's node side, which then runs the worker
    answer: PromptAnswer | None = None  # the latest, for its debugger
    profiles: tuple[ProfileOrder, ...] = ()  # the latest few; each is taken once


@dataclass(frozen=True)
class Peer:
    """Another node's agent, to be probed for as long as it is listed."""

    identity: str
    addresses: tuple[str, ...]  # first the one that its ranks use
    port: int
    suspect: bool = False
    urgent: bool = False  # a job stands still for it, so its host has little time to answer


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    heartbeat: float = 1.0
    hold: float = 0.0  # between two batches of output, and two samples of load


@dataclass(frozen=True)
class NodeOrders:
    workers: tuple[WorkerOrder, ...] = ()
    used_ports: tuple[int, ...] = ()
    peers: tuple[Peer, ...] = ()
    debug: bool = False  # send the agent's debug log to the controller
    pace: Pace = Pace()


@dataclass(frozen=True)
class AgentConfig:
    """What an agent is started with."""

    ranks_per_node: int | None
    env: dict[str, str] = field(repr=False)
    warm: bool
    allocation: Allocation
    network: str | None
    node: str = ""
    session_folder: str = ""  # the controller's, which the node may or may not see
    copies: str = ""  # where its copies of working folders are
