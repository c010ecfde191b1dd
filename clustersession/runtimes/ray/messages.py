"""The session's Ray cluster: what each of its nodes is told, and what it tells."""

from dataclasses import dataclass, field
from typing import Literal

from clustersession.model.runtime_data import RuntimeData

TOKEN_FILE = "ray-token"
BASELINE_FILE = "ray-environment.json"  # what Ray's workers start with, before any runtime_env
JOB_LAUNCH = "job-launch"  # the Launch of the job that a Ray node works for
RAY_LOGS = "ray/cs/logs"
# For every process of the cluster, and every driver.
SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "",  # one that the user has set would win over the file
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # a head reports even that reporting is off
    # In spite of its name: without it, Ray finds its own address by a route to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@dataclass(frozen=True)
class RayOrder(RuntimeData):
    token: str = field(repr=False)
    name: str
    address: str
    cpus: int
    gpus: int
    neighbours: int  # nodes that share its host's memory
    memory: int | None
    head: str | None  # its address; empty for the head itself, and None until it may start
    is_whole: bool = False  # all the nodes have joined
    clients: bool = False  # a notebook wants to connect
    dead: tuple[str, ...] = ()  # Ray's ids of the nodes that are gone
    drain_seconds: float | None = None


@dataclass(frozen=True)
class RayStatus(RuntimeData):
    """What the process that runs Ray on a node says about it."""

    version: str
    id: str = ""  # once it has registered
    head: str = ""
    busy: bool = False  # the head speaks for the whole cluster, here and below
    unregistered: tuple[str, ...] = ()  # the dead nodes that Ray has been told of
    client_port: int | None = None
    dashboard: str = ""


@dataclass(frozen=True)
class RayNodeStatus(RuntimeData):
    """What the agent says about its Ray node."""

    ray: RayStatus | None = None
    working: bool = False  # one of Ray's workers has just been inside a call
    serving: int = 0  # the job that its workers' output now counts to


@dataclass(frozen=True)
class RayUsage(RuntimeData):
    droppable = True  # another comes every second

    resources: dict[str, tuple[float, float]] = field(default_factory=dict)  # in use, and in all
    waiting: int = 0  # tasks, actors and placement groups
    unmet: tuple[str, ...] = ()  # demands that these nodes could never meet


@dataclass(frozen=True)
class RayView(RuntimeData):
    state: Literal["starting", "ready", "failed"]
    nodes: int  # how many have registered
    head: str | None = None
    address: str = ""
    dashboard: str = ""
    client_port: int | None = None
    reason: str = ""  # what it waits for, or why it failed
    usage: RayUsage = field(default_factory=RayUsage)

    @property
    def shortfall(self) -> str:
        unmet = "; ".join(self.usage.unmet)
        return unmet and f"Ray has work that its nodes are too small or too few for: {unmet}."


@dataclass(frozen=True)
class StartRay(RuntimeData):
    folder: str


@dataclass(frozen=True)
class StopRay(RuntimeData):
    pass


@dataclass(frozen=True)
class ReadRayToken(RuntimeData):
    pass


@dataclass(frozen=True)
class RayToken(RuntimeData):
    token: str
