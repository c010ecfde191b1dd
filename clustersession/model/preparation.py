"""What an agent does for a worker besides running it, and what it has to show for that."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Scratch:
    """The attempt's shared folder. One worker makes it, and every other must then find it."""

    name: str  # how its name begins
    stale: str  # how the names of this session's earlier ones begin
    parent: str | None = None  # the user's choice
    makes: bool = False
    path: str = ""  # once it is made


@dataclass(frozen=True)
class ForRole:
    """Hold a free port for it, and say when it is ready."""

    pattern: str | None = None  # in the line that it is ready with; None waits for its port
    ready_within: float | None = None  # where others wait for it
    logs: tuple[str, ...] = ()
    scratch: Scratch | None = None
    serves: bool = False


@dataclass(frozen=True)
class ForMpiRank:
    """Start it with the variables that mpirun has for its rank."""


@dataclass(frozen=True)
class ForMpirun:
    needed: bool  # a rank is still there, and may be using MPI to write a last checkpoint
    launched: bool = False  # every rank has been started
    versions: dict[str, str] = field(default_factory=dict)  # of Open MPI, by node
    hosts: dict[str, str] = field(default_factory=dict)  # its name for each node with a daemon


@dataclass(frozen=True)
class ForMpiDaemon:
    needed: bool


Preparation = ForRole | ForMpiRank | ForMpirun | ForMpiDaemon


@dataclass(frozen=True)
class Prepared:
    port: int | None = None
    scratch: str = ""
    ready: bool = False
    deserted: bool = False  # a server has exited with 0, and the job did not end soon after
    mpi_version: str = ""
    commands: dict[str, str] = field(default_factory=dict)  # that mpirun wants run, by node
    dismissed: bool = False  # the rank ended because mpirun had given the attempt up
