"""A provider allocates nodes, runs a command on them, and releases them."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol, cast

from clustersession.model import registry
from clustersession.model.snapshot import Cost
from clustersession.model.specs import Allocation, Capacity, SessionSpec, Term

Ask = Callable[[str], Awaitable[str]]


@dataclass(frozen=True)
class Desk:
    """What a provider gets from the controller."""

    session_id: str
    held: Mapping[str, Allocation]  # what an earlier controller of the session allocated
    ask: Ask  # the person; raises ClusterError if nobody answers
    notice: Callable[[str, str, Term | None], None]  # a node, what it waits for, and its term
    lose: Callable[[str, str], None]  # a node, and the reason
    note: Callable[[str, str], None]  # an event's kind and message
    is_leaving: Callable[[str], bool]
    recall: Callable[[str, float, str], None]  # a node, when it is taken back, and why
    folder: Path  # the session's own, and private, for what a later controller must find
    cost: Callable[[], Cost | None]
    set_aside: Collection[str] = ()  # hosts that must not be given out again; it grows


class Link(Protocol):
    """A command that runs on a node's host."""

    reader: asyncio.StreamReader

    def write(self, data: bytes) -> None: ...

    async def wait(self) -> tuple[int, str]:
        """The command's exit status, and the end of what it wrote to stderr."""

    async def close(self) -> None: ...


class Provider(Protocol):
    async def allocate(self, node: str) -> Allocation:
        """Wait until the node has a host. Cancelling it withdraws the request."""

    async def open(self, allocation: Allocation) -> Link:
        """Run `sh` there. Raises Hopeless if the allocation is over."""

    def doubt(self) -> None:
        """A node has fallen silent, so any news of it is wanted now."""

    async def release(self, node: str, clean: bool) -> str | None:
        """Give back whatever the node has, which may be nothing, or say why it stays ours.

        `clean` is whether its processes were seen to end.
        """

    async def close(self) -> None: ...


class ProviderSpec(Protocol):
    """What users pass to `start`: a dataclass whose fields are the provider's settings.

    It may also have `login`, `max_cost`, and `idle_timeout`, the default in seconds.
    """

    name: ClassVar[str]

    def capacity(self, session: SessionSpec) -> Capacity | None:
        """Raises BadInput if such a session could never start."""

    def connect(self, session: SessionSpec, desk: Desk) -> Provider: ...


def provider_names() -> list[str]:
    return registry.names("providers")


def find_provider(name: str) -> type[ProviderSpec]:
    return cast(type[ProviderSpec], registry.find("providers", name))
