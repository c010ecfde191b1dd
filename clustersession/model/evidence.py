"""What a rank records about itself, as structure, for a diagnosis to be made from."""

import re
from dataclasses import dataclass
from typing import Literal

from clustersession.model.frames import Frame, GroupProgress, collective_in, own_frame

_TRANSPORT_TYPE = re.compile(r"torch\.distributed\.Dist\w*Error|mpi4py\.MPI\.Exception")
_TRANSPORT_MESSAGE = re.compile(
    r"gloo[/\]]|Gloo connect|NCCL (error|communicator)|\[c10d\]|^Socket Timeout"
)

Fate = Literal[
    "uncaught",
    "exited",  # its handler ended the process
    "gave_up",  # it broke off the work, and the script then ended as if all were well
    "handled",
    "thread",  # it ended a thread
    "task",  # it ended a task of a pool, and lies in that task's future
    "child",  # a child process died of a signal, whose name is its type
    "printed",  # another process of the rank printed it, so it was read from text
]


@dataclass(frozen=True)
class RaisedError:
    """One exception of a chain."""

    type: str  # with its module, unless it is built in
    message: str = ""
    frames: tuple[Frame, ...] = ()  # the outermost first
    bases: tuple[str, ...] = ()
    errno: int | None = None
    subject: str = ""  # the file or the module that it is about
    is_cause: bool = False  # the next one was raised `from` it

    def is_a(self, *types: str) -> bool:
        return any(name in types for name in (self.type, *self.bases))

    @property
    def collective(self) -> str:
        """The collective whose communication failed, if that is what this is."""
        is_transport = any(map(_TRANSPORT_TYPE.fullmatch, (self.type, *self.bases))) or (
            self.type == "RuntimeError" and _TRANSPORT_MESSAGE.search(self.message[:300])
        )
        return (collective_in(self.frames) or "a collective") if is_transport else ""

    def __str__(self) -> str:
        first_line = self.message.strip().partition("\n")[0][:300]
        return f"{self.type.removeprefix('__main__.')}: {first_line}".strip(": ").rstrip(". ")


@dataclass(frozen=True)
class ErrorRecord:
    chain: tuple[RaisedError, ...]  # the first to be raised comes first
    fate: Fate = "uncaught"
    thread: str = ""
    time: float = 0.0  # on its node's clock
    count: int = 1  # how often that line has raised it
    # Whether it came before the rank's collectives and backward passes, among them, or after.
    when: Literal["before", "during", "last"] = "last"

    @property
    def error(self) -> RaisedError:
        return self.chain[-1]

    @property
    def place(self) -> Frame | None:
        return own_frame(self.error.frames)


@dataclass(frozen=True)
class Software:
    python: str = ""  # its version and path
    packages: tuple[tuple[str, str], ...] = ()  # the versions of those that were imported
    sources: tuple[tuple[str, int], ...] = ()  # a checksum of each of the job's own files


@dataclass(frozen=True)
class RankFacts:
    errors: tuple[ErrorRecord, ...] = ()  # the oldest first
    finished: bool = False  # its script has ended, though its process may not have
    groups: tuple[GroupProgress, ...] = ()
    changes: tuple[str, ...] = ()  # what the script made of the settings that it was given
    software: Software = Software()
    time: float = 0.0

    @property
    def ending(self) -> ErrorRecord | None:
        """The exception that ended the script."""
        fates = ("uncaught", "exited", "gave_up")
        return next((error for error in self.errors if error.fate in fates), None)


@dataclass(frozen=True)
class NotFinite:
    step: int  # counted from this process's first
    what: Literal["loss", "gradient", "update"]  # an update has the gradients of all ranks
    value: str
    offset: int | None = None  # from that count to the steps that the script reports


@dataclass(frozen=True)
class TrainingFacts:
    """What has gone wrong in a rank's training, without an exception."""

    not_finite: NotFinite | None = None
    alone: Literal["", "no_group", "no_collectives"] = ""


@dataclass(frozen=True)
class MissingFile:
    """A file of the user's that was not copied to a node."""

    path: str
    reason: str
    is_in_error: bool  # otherwise only the script or its arguments name it


@dataclass(frozen=True)
class AttemptSetup:
    """What an attempt ran on, to be compared with a later one that fails."""

    attempt: int
    ranks: int
    hosts: tuple[str, ...]
    software: Software = Software()
