"""How a provider tells `gc` about what its sessions can leave behind."""

import getpass
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class Resource:
    """Something that a session made. The provider must mark it with the last three fields."""

    region: str  # or whatever else the provider's resources are grouped by, such as a namespace
    kind: str
    id: str  # unique in its region
    detail: str
    session: str
    session_id: str
    owner: str  # what `this_owner` returned where it was made


@dataclass(frozen=True)
class StoredSession:
    """A session of this provider's that is stored here, live or ended."""

    settings: dict[str, Any]  # the fields of its spec
    folder: Path  # its `Desk.folder`


class Cleaner(Protocol):
    """A dataclass that a spec names as its `cleaner`. Its fields are flags of `gc`.

    It only finds and removes. `gc` decides what is no longer in use, and asks the user.
    """

    async def find(
        self, sessions: Sequence[StoredSession], failed: Callable[[str], None]
    ) -> list[Resource]:
        """Everything that any session has made, in the order in which it can be removed.

        `sessions` show where to look. A place that cannot be searched is reported to `failed`,
        so that it does not hide the others. Raises BadInput if the provider is not set up here.
        """

    async def remove(self, resource: Resource) -> str | None:
        """Remove it, or return why it cannot go yet; `gc` then tries again."""


def this_owner() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"
