"""What the user asked for: a session, and a job on it."""

from dataclasses import dataclass, field
from typing import Any, Literal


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
    env: dict[str, str] = field(default_factory=dict)
    workdir: str | None = None
    idle_timeout: float | None = None
    auto_replace: bool = True
    warm: bool = True


@dataclass(frozen=True)
class Capacity:
    """The most nodes that a provider can give a session."""

    nodes: int
    reason: str


@dataclass(frozen=True)
class Allocation:
    """What a provider gave one node. It is stored, so that another controller can adopt it."""

    host: str
    address: str
    env: dict[str, str] = field(default_factory=dict)
    neighbours: int = 1  # nodes expected to share the host's CPUs


@dataclass(frozen=True)
class Program:
    kind: Literal["script", "module", "argv", "function"]
    target: str
    args: tuple[str, ...] = ()
    folder: str = "/"
    python: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    warm: bool = False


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


@dataclass(frozen=True)
class Source:
    path: str
    text: bytes


@dataclass(frozen=True)
class Code:
    """A job's code as it was at `run`. Only clients and ranks look inside."""

    sources: dict[str, Source] = field(default_factory=dict)  # by module name
    function: bytes | None = None
    python_version: tuple[int, int] | None = None  # that pickled the function
    path: tuple[str, ...] = ()  # where the function's own imports are
    listings: dict[str, str] = field(default_factory=dict)  # its files and cells, for tracebacks
