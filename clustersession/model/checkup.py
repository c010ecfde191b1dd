"""What `doctor` finds on the nodes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NodeEnvironment:
    """What a node's interpreter sees. A limit of None is no limit."""

    interpreter: str
    python: str
    packages: dict[str, str]  # those that are installed, of the ones that matter
    shared_memory: int
    open_files: int | None
    locked_memory: int | None
    clock: float  # the time there; in a report, how far it is ahead of the controller's
    logout: tuple[str, ...] = ()  # settings of logind that harm a node when its link drops
    has_rdma: bool = False  # an InfiniBand, RoCE or EFA device


@dataclass(frozen=True)
class NodeReport:
    node: str
    host: str
    cpus: int
    gpus: int
    interface: str
    address: str
    unreachable: tuple[str, ...] = ()  # the peers that it cannot reach
    environment: NodeEnvironment | None = None
    failure: str = ""  # why there are none
    problems: tuple[str, ...] = ()
