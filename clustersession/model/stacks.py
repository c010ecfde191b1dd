"""Where a rank's main thread is."""

import re
from dataclasses import dataclass

_LIBRARY = re.compile(
    r"/(site|dist)-packages/|/lib/python\d|^<frozen "
    r"|/clustersession/(elastic|rank|runtimes)/"
)
_COMMUNICATING = re.compile(r"/torch/(distributed|nn/parallel)/|/clustersession/elastic/group")
_IN_TORCHS_PLACE = re.compile(r"/clustersession/elastic/(waiting|averaging|replica)")
_INNER = re.compile(r"_.*|wrapper|inner|decorate_context")


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}"


@dataclass(frozen=True)
class Stack:
    rank: int
    role: str = ""
    frames: tuple[Frame, ...] = ()  # the outermost first
    collectives: int | None = None  # that it has begun
    handling: str = ""  # the exception that it is on its way out with
    absence: str = ""  # why there are no frames
    node: str = ""
    pid: int = 0

    @property
    def own_frame(self) -> Frame | None:
        """The innermost in the user's code, or else the innermost."""
        inward = self.frames[::-1]
        return next((f for f in inward if not _LIBRARY.search(f.file)), next(iter(inward), None))

    @property
    def waits_in(self) -> str:
        """The collective that it is in, if any."""
        inward = [frame for frame in self.frames[::-1] if not _IN_TORCHS_PLACE.search(frame.file)]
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
