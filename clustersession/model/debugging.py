"""What passes between a user and a live rank: a debugger's prompts, and requests for a profile."""

from dataclasses import dataclass

BREAKPOINT_HOOK = "clustersession.rank.debugger.set_trace"  # for PYTHONBREAKPOINT
ANY_PROMPT = -1  # in place of a prompt's number
MOST_PROFILED_STEPS = 100  # a rank keeps their events in memory


@dataclass(frozen=True)
class Breakpoint:
    """Where a process is stopped, and what its debugger says."""

    file: str
    line: int
    function: str
    prompt: str  # empty while a command runs
    output: str  # since the last command
    number: int = 0  # the agent gives each prompt its own


@dataclass(frozen=True)
class PromptAnswer:
    number: int
    line: str


@dataclass(frozen=True)
class Profilable:
    """The rank takes each `ProfileOrder` over the connection that this came by."""


@dataclass(frozen=True)
class ProfileOrder:
    steps: int
    blob: str  # for its `Recording`


@dataclass(frozen=True)
class Recording:
    """One rank's part of a profile."""

    trace: bytes = b""  # as torch.profiler exports it, gzipped
    boundaries: tuple[int, ...] = ()  # of the steps, in nanoseconds on the node's clock
    error: str = ""


def profile_blob(job: int, profile: int, rank: int) -> str:
    return f"profile-{job}-{profile}-{rank}"
