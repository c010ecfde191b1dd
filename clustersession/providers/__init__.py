"""A provider allocates nodes, runs a command on them, and releases them."""

import asyncio
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import ClassVar, Protocol

from clustersession.model.errors import BadInput
from clustersession.model.specs import Allocation, Capacity, SessionSpec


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

    async def open(self, allocation: Allocation, argv: Sequence[str]) -> Link: ...

    async def release(self, node: str) -> None:
        """Give back whatever the node has. It may have nothing, or be released already."""


class ProviderSpec(Protocol):
    """What users pass to `start`: a dataclass whose fields are the provider's settings."""

    name: ClassVar[str]

    def capacity(self, session: SessionSpec) -> Capacity | None:
        """Raises BadInput if such a session could never start."""

    def connect(self, session: SessionSpec, held: Mapping[str, Allocation]) -> Provider:
        """`held` is what an earlier controller of the session allocated."""


def find_provider(name: str) -> type[ProviderSpec]:
    if name == "local":  # a controller that runs from the bundle has no entry points
        from clustersession.providers.local import Local

        return Local
    installed = metadata.entry_points(group="clustersession.providers")
    if name not in installed.names:
        known = ", ".join(sorted({"local", *installed.names}))
        raise BadInput(f"There is no provider {name!r}; the installed ones are: {known}.")
    spec: type[ProviderSpec] = installed[name].load()
    return spec
