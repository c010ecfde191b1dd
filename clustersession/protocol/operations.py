"""Small tasks for a host, each with one answer. Paths in entries are relative to a root."""

from dataclasses import dataclass
from typing import Literal

from clustersession.model.checkup import NodeEnvironment


@dataclass(frozen=True)
class Entry:
    path: str
    kind: Literal["file", "folder", "link"]
    size: int = 0
    changed: int = 0  # in nanoseconds
    inode: int = 0
    mode: int = 0
    target: str = ""  # of a link


@dataclass(frozen=True)
class Piece:
    entry: Entry
    offset: int
    data: bytes
    last: bool


@dataclass(frozen=True)
class Look:
    root: str
    paths: tuple[str, ...]


@dataclass(frozen=True)
class Survey:
    """All that lies under these paths, which may be patterns."""

    root: str
    patterns: tuple[str, ...] = (".",)
    newer_than: str | None = None  # a file


@dataclass(frozen=True)
class Digest:
    root: str
    paths: tuple[str, ...]


@dataclass(frozen=True)
class Read:
    """A few megabytes: from `offset` in the first entry, and on through the others."""

    root: str
    entries: tuple[Entry, ...]
    offset: int


@dataclass(frozen=True)
class Write:
    root: str
    pieces: tuple[Piece, ...]
    token: str  # of this copy, for its drafts


@dataclass(frozen=True)
class Settle:
    """End a sync: remove what the last one brought and this one did not, and leave a stamp."""

    root: str
    paths: tuple[str, ...]
    manifest: str
    stamp: str


@dataclass(frozen=True)
class Examine:
    agent_folder: str
    agent_pid: int


@dataclass(frozen=True)
class Shell:
    """From here on the link carries `ShellInput` one way, and output and an `Exit` the other."""

    agent_folder: str
    folder: str
    argv: tuple[str, ...]
    terminal: str
    size: tuple[int, int] | None  # rows and columns; None for pipes in place of a terminal


@dataclass(frozen=True)
class Tunnel:
    """From here on the link carries that port's own bytes."""

    host: str
    port: int


@dataclass(frozen=True)
class ShellInput:
    data: bytes  # with no size either, the end of the input
    size: tuple[int, int] | None = None


@dataclass(frozen=True)
class ShellOutput:
    data: bytes
    is_error: bool = False


@dataclass(frozen=True)
class Exit:
    status: int


@dataclass(frozen=True)
class FileListing:
    entries: tuple[Entry, ...] = ()


@dataclass(frozen=True)
class Digests:
    digests: tuple[str, ...]


@dataclass(frozen=True)
class Pieces:
    pieces: tuple[Piece, ...]
    finished: int  # how many of the entries


@dataclass(frozen=True)
class Failure:
    message: str


Operation = Look | Survey | Digest | Read | Write | Settle | Examine
Result = FileListing | Digests | Pieces | NodeEnvironment | Failure
