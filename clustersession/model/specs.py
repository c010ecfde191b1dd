"""What the user asked for: a session, and a job on it."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Literal

from clustersession.model import registry
from clustersession.model.runtime_data import RuntimeData

ELASTIC_VARIABLE = "CLUSTERSESSION_ELASTIC"  # "0" runs a framework's training as an ordinary script
FIRST_SIZE_VARIABLE = (
    "CLUSTERSESSION_FIRST_SIZE"  # for a rank that starts after such a training has
)
JOINING_VARIABLE = "CLUSTERSESSION_JOINING"  # and set too if other ranks hold its state


@dataclass(frozen=True)
class SessionSpec:
    name: str
    provider: str
    settings: dict[str, Any]  # the provider's own
    nodes: int
    python: str
    origin: str = "/"  # the folder that it was started from
    ranks_per_node: int | None = None
    setup: str | None = None
    wrapper: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict, repr=False)  # it can hold secrets
    workdir: str | None = None
    idle_timeout: float | None = None
    auto_replace: bool = True
    warm: bool = True
    python_given: bool = True  # otherwise `python` is the client's own, and only a first guess
    network: str | None = None
    sync_limit: int = 512 << 20
    login: str | None = None  # the host that runs its controller
    max_cost: float | None = None  # in US dollars, like every price
    spares: int = 0

    @property
    def is_local(self) -> bool:
        """Whether the nodes are all processes on the client's machine."""
        return registry.is_local_provider(self.provider)

    @property
    def remote(self) -> bool:
        """Whether the nodes may see other files than the client does."""
        return not self.is_local or bool(self.wrapper)


@dataclass(frozen=True)
class Capacity:
    """The most nodes that a provider can give a session."""

    nodes: int
    reason: str


@dataclass(frozen=True)
class Allocation:
    """What a provider gave one node. It is stored, so that another controller can adopt it."""

    host: str
    address: str = ""  # by default the node's peers find one that works
    env: dict[str, str] = field(default_factory=dict)
    neighbours: int = 1  # nodes expected to share the host's CPUs
    cpus: int | None = None  # where the provider knows better than the host
    gpus: int | None = None
    memory: int | None = None
    handle: str = ""  # the provider's own name for it
    needs_holder: bool = False  # what a link starts there dies with that link
    hourly_price: float | None = None
    setup: str = ""  # comes before the session's own, unless that names its Python
    disposable: bool = False  # its processes and files end with it
    boot_seconds: float = 0.0  # how long its host may take to come up, before `setup` can begin
    # How long a disposable node waits for a controller, while it has the only record of some work.
    hold_seconds: float = 0.0


@dataclass(frozen=True)
class Term:
    """The time that an allocation lasts."""

    ends_at: float
    seconds: float  # its whole length
    margin: float  # how long before the end its ranks must leave
    renew_at: float | None = None


@dataclass(frozen=True)
class Program:
    kind: Literal["script", "module", "argv", "function", "cell"]
    target: str
    args: tuple[str, ...] = ()
    folder: str = "/"
    python: str | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    warm: bool = False
    home: str = "/"  # where the client has `folder`; paths under it move with the folder
    has_breakpoint: bool = False  # its own code seems to call one

    def locate(self, path: str) -> str:
        """Translate a path of the client's into the same file's path on this node."""
        inside = PurePosixPath(path).is_relative_to(self.home)
        return str(self.folder / PurePosixPath(path).relative_to(self.home)) if inside else path


@dataclass(frozen=True)
class JobSpec:
    name: str
    program: Program
    runtime: str = "ddp"
    size: tuple[int, int] | None = None  # fewest and most nodes; None follows the session
    ranks_per_node: int | None = None  # None is the session's
    max_restarts: int | None = None
    resume_args: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    grace: float = 10.0
    signal: str = "SIGTERM"
    hang_timeout: float | None = None
    options: RuntimeData | None = None  # the runtime's own
    args_text: str = ""  # its arguments, for people to read


@dataclass(frozen=True)
class Source:
    path: str
    text: bytes


@dataclass(frozen=True)
class Code:
    """A job's code as it was at `run`. Only clients and ranks look inside.

    A function's pickle follows this in its file.
    """

    sources: dict[str, Source] = field(default_factory=dict)  # by module name
    python_version: tuple[int, int] | None = None  # of the Python that pickled the function
    path: tuple[str, ...] = ()  # where the function's own imports are
    listings: dict[str, str] = field(default_factory=dict)  # its files and cells, for tracebacks
