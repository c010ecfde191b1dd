"""Messages between a gateway and its far end, which carry many clients over one link."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hosted:
    """The answer to the session's record, which is the first message."""

    folder: str  # the session's, on the login host
    copies: str  # where copies of working folders go


@dataclass(frozen=True)
class Carried:
    channel: int
    data: bytes  # none closes it


@dataclass(frozen=True)
class Ended:
    """Sent in place of a reply: the session is over, and its history can be fetched."""


@dataclass(frozen=True)
class Dismiss:
    """The history has been fetched, and can go."""
