"""Lines of code, whose code they are, and the collectives that ranks are in."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

# The user's own project may be in a folder of our name, so our packages are named too.
_OURS = re.compile(
    r"/clustersession/(elastic|host|integrations|model|protocol|rank|runtimes)/[\w/]+\.py$"
)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python\d|^<frozen ")
_COMMUNICATING = re.compile(
    r"/torch/(distributed|nn/parallel)/|/clustersession/(elastic/group|integrations/peers)"
)
# These stand in for parts of torch, so the frame that called them says what the rank waits in.
_OUR_WRAPPERS = re.compile(
    r"/clustersession/(elastic/(waiting|averaging|replica|nccl|checked_collectives)"
    r"|rank/(stores|forkserver))"
)
_INNER = re.compile(r"_.*|wrapper|inner|decorate_context")


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str

    @property
    def is_ours(self) -> bool:
        return _OURS.search(self.file) is not None

    @property
    def is_library(self) -> bool:
        return _LIBRARY.search(self.file) is not None

    @property
    def is_users(self) -> bool:
        return not self.is_ours and not self.is_library

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}"


@dataclass(frozen=True)
class Collective:
    number: int  # within its process group, and the same on all of its ranks
    kind: str
    inputs: str  # their types and shapes
    elements: int = 0


@dataclass(frozen=True)
class GroupProgress:
    """How far one rank has got in one process group."""

    name: str
    enqueued: int
    completed: int
    nearby: tuple[Collective, ...]  # the last few that completed, and the first few after them

    @property
    def pending(self) -> Collective | None:
        """The first collective that it has begun and not finished."""
        return next((each for each in self.nearby if each.number > self.completed), None)


def own_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost in the user's code, or else in a library that no code of ours has called."""
    if own := next((frame for frame in reversed(frames) if frame.is_users), None):
        return own
    return None if not frames or any(frame.is_ours for frame in frames) else frames[-1]


def collective_in(frames: Sequence[Frame]) -> str:
    """The collective that the innermost frames are in, if any."""
    inward = [frame for frame in reversed(frames) if not _OUR_WRAPPERS.search(frame.file)]
    if inward and "/torch/autograd/" in inward[0].file:
        return "backward"
    if not inward or not _COMMUNICATING.search(inward[0].file):
        return ""
    named = ""
    for frame in inward:
        if not _COMMUNICATING.search(frame.file):
            break
        named = named if _INNER.fullmatch(frame.function) else frame.function
    return named or inward[0].function


def listed(frames: Sequence[Frame]) -> list[str]:
    """As in a traceback, and without our own."""
    return [f'  File "{f.file}", line {f.line}, in {f.function}' for f in frames if not f.is_ours]
