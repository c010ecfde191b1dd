"""A provider allocates nodes, runs a command on them, and releases them."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol, cast, runtime_checkable

from clustersession.model import registry
from clustersession.model.errors import ClusterError
from clustersession.model.offers import Offer
from clustersession.model.snapshot import Cost
from clustersession.model.specs import Allocation, Capacity, SessionSpec, Term

Ask = Callable[[str], Awaitable[str]]

DEFAULT_PROVIDER = "local"
_log = logging.getLogger(__name__)


class TransientError(ClusterError):
    """The call may work later. It may also have worked already, if only its answer was lost."""


@dataclass(frozen=True)
class Desk:
    """What a provider gets from the controller: facts about the session, and callbacks."""

    session_id: str
    held: Mapping[str, Allocation]  # what an earlier controller of the session allocated
    ask: Ask  # Asks the user, and raises ClusterError if nobody answers.
    notice: Callable[[str, str, Term | None], None]  # a node, what it waits for, and its term
    lose: Callable[[str, str], None]  # a node, and the reason
    note: Callable[[str, str], None]  # an event's kind and message
    is_leaving: Callable[[str], bool]
    recall: Callable[[str, float, str], None]  # a node, when it is taken back, and why
    folder: Path  # The session's private folder, for what a later controller must find.
    cost: Callable[[], Cost | None]
    set_aside: Collection[str] = ()  # Hosts that must not be given out. It changes over time.
    # A node, and whether its processes are stopped for now. It is not taken for dead meanwhile.
    suspend: Callable[[str, bool], None] = lambda node, suspended: None
    charge: Callable[[float], None] = lambda dollars: None  # a cost besides the hourly prices


class Link(Protocol):
    """A command that runs on a node's host."""

    reader: asyncio.StreamReader

    def write(self, data: bytes) -> None: ...

    async def wait(self) -> tuple[int, str]:
        """The command's exit status, and the end of what it wrote to stderr.

        It may raise Hopeless, where that shows that no other node could start either.
        """

    async def close(self) -> None: ...


class Provider(Protocol):
    async def allocate(self, node: str) -> Allocation:
        """Wait until the node has a host. Cancelling it withdraws the request."""

    async def open(self, allocation: Allocation) -> Link:
        """Run `sh` there. Raises Hopeless if the allocation is over."""

    def doubt(self) -> asyncio.Future[None] | None:
        """A node has stopped answering, so check on the nodes now."""

    async def release(self, node: str, clean: bool) -> str | None:
        """Give back whatever the node has, which may be nothing, or say why it stays ours.

        `clean` is whether its processes were seen to end.
        """

    async def close(self) -> None: ...


@runtime_checkable
class KeepsDisks(Protocol):
    """Optional, for a provider of disposable nodes. It is called while a node holds results."""

    async def keep_disk(self, node: str, keep: bool) -> str:
        """Set whether the node's disk outlives the node, however that ends. Returns its name."""


@runtime_checkable
class HasOffers(Protocol):
    """Optional, for a provider's spec. `doctor` and the panel's form show what it returns."""

    async def offers(self, ask: Ask) -> list[Offer]:
        """What this user may ask for. It is called without a session."""


class ProviderSpec(Protocol):
    """What users pass to `start`: a dataclass whose fields are the provider's settings.

    Each field is a flag of `up`, a field of the panel's form and a key of a profile; see
    `options.option`. These attributes are optional:

    - `title`: the provider's name in the form.
    - `login`: the host that runs the controller.
    - `max_cost`, and `idle_timeout`, the default in seconds.
    - `default_python`: the nodes' interpreter, where the client's path would be a poor guess.
    - `is_local`: true if the nodes are processes on the client's machine.
    - `cleaner`: a `resources.Cleaner` class, with which `gc` removes what sessions left behind.
    """

    name: ClassVar[str]

    def capacity(self, session: SessionSpec) -> Capacity | None:
        """Raises BadInput if such a session could never start."""

    def connect(self, session: SessionSpec, desk: Desk) -> Provider: ...


def provider_names() -> list[str]:
    return registry.names("providers")


def find_provider(name: str) -> type[ProviderSpec]:
    return cast(type[ProviderSpec], registry.find("providers", name))


def all_providers() -> dict[str, type[ProviderSpec]]:
    """The built-in ones first. An installed one that is broken must not stop the others."""
    found = {}
    for name in provider_names():
        try:
            found[name] = find_provider(name)
        except Exception as error:
            _warn_of_broken(name, repr(error))
    return dict(sorted(found.items(), key=lambda item: not _is_built_in(item[1])))


def _is_built_in(provider: type) -> bool:
    return provider.__module__.startswith(f"{__name__}.")


@functools.cache
def _warn_of_broken(name: str, error: str) -> None:
    """Cached, so that the panel, which lists the providers every second, warns only once."""
    _log.warning("The provider %r is left out, since it cannot be loaded: %s", name, error)
