"""A job that runs one program in named roles."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")  # not a shell's ${host}


@dataclass(frozen=True)
class RolesSpec:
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


def placeholders_in(text: str) -> set[str]:
    return set(_PLACEHOLDER.findall(text))


def fill(text: str, values: Mapping[str, str]) -> str:
    """Other braces stay as they are, so that JSON and format strings pass through."""
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)
