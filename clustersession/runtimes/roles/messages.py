"""A job that runs one program in named roles."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from clustersession.model.runtime_data import RuntimeData

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")  # not a shell's ${host}


@dataclass(frozen=True)
class RolesSpec(RuntimeData):
    counts: dict[str, int | None]  # in rank order; None is one in each slot of the nodes
    servers: tuple[str, ...] = ()
    order: tuple[str, ...] = ()
    ready: dict[str, str] = field(default_factory=dict)
    ready_timeout: float = 600.0
    logs: tuple[str, ...] = ()
    scratch: str | None = None

    @property
    def placeholders(self) -> set[str]:
        return {"role", "index", "host", "port", "scratch", *(f"{r}_hosts" for r in self.counts)}


@dataclass(frozen=True)
class Scratch:
    """The attempt's shared folder. One worker makes it, and every other must then find it."""

    name: str  # how its name begins
    stale: str  # how the names of this session's earlier ones begin
    parent: str | None = None  # the user's choice
    makes: bool = False
    path: str = ""  # once it is made


@dataclass(frozen=True)
class RoleConfig(RuntimeData):
    """The agent holds a free port for the process, and says when the process is ready."""

    pattern: str | None = None  # matches the line that shows it is ready; None waits for its port
    ready_within: float | None = None  # set where other roles wait for it
    logs: tuple[str, ...] = ()
    scratch: Scratch | None = None
    serves: bool = False


@dataclass(frozen=True)
class RoleStatus(RuntimeData):
    port: int | None = None
    scratch: str = ""
    ready: bool = False
    exited_early: bool = False  # a server has exited with 0, and the job did not end soon after


def placeholders_in(text: str) -> set[str]:
    return set(_PLACEHOLDER.findall(text))


def fill(text: str, values: Mapping[str, str]) -> str:
    """Other braces stay as they are, so that JSON and format strings pass through."""
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)
