"""Messages between an agent and its workers, and the files in a worker's folder."""

import signal
from dataclasses import dataclass

from clustersession.model.debugging import Breakpoint, Profilable
from clustersession.model.evidence import RankFacts, TrainingFacts
from clustersession.model.frames import Frame, GroupProgress
from clustersession.model.records import Blob
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.specs import Program
from clustersession.model.status import LoopStatus

SOCKET = "agent.sock"
LAUNCH = "launch"
KEY = "key"  # in the node's folder, above its workers'
REPORTS = "reports"
MOST_REPORT_BYTES = 1 << 20  # the agent cuts a longer line
DUMP = "stack-"  # a file name's beginning; a pid follows
DUMP_SIGNAL = signal.SIGURG  # which does nothing to a process without a handler
FOLDER_VARIABLE = "CLUSTERSESSION_WORKER"
OURS_VARIABLE = "CLUSTERSESSION_CHOSEN"  # names the variables that we set and the user did not
# NCCL reads these once in a process, and all ranks of a communicator need the same.
NCCL_READ_ONCE = {
    # Connect everything at creation, or a later collective could wait for a dead peer on the CPU.
    "NCCL_RUNTIME_CONNECT": "0",
    # NVLink SHARP's multicast groups are not known to survive the loss of a rank.
    "NCCL_NVLS_ENABLE": "0",
}
NOTICE = "notice"  # a file in the agent's folder, once the whole node has been sent SIGTERM
TERMINATED = "terminated"  # a file in the worker's folder, once the agent itself sends it one


@dataclass(frozen=True)
class Launch:
    program: Program
    code_path: str | None
    result_blob: str
    signal: str = "SIGTERM"  # what will ask it to stop


@dataclass(frozen=True)
class Raised:
    traceback: str
    facts: RankFacts | None = None


@dataclass(frozen=True)
class ScriptEnded:
    """The script has ended without an exception."""

    facts: RankFacts


@dataclass(frozen=True)
class Trained:
    facts: TrainingFacts


@dataclass(frozen=True)
class Caution:
    """What the job's user should know about how it runs."""

    message: str


@dataclass(frozen=True)
class Inspectable:
    """Each byte that comes over this connection is answered with `StackSample`."""

    pid: int


@dataclass(frozen=True)
class StackSample:
    pid: int
    frames: tuple[Frame, ...]
    collectives: int | None
    handling: str
    nccl_groups: tuple[GroupProgress, ...]
    mpi_call: str
    facts: RankFacts


FromWorker = (
    Raised
    | ScriptEnded
    | Trained
    | Caution
    | Blob
    | LoopStatus
    | Inspectable
    | StackSample
    | Breakpoint
    | Profilable
    | RuntimeData
)


@dataclass(frozen=True)
class Fork:
    """A request to the fork server. The worker's stdout and stderr come with it."""

    folder: str
    env: dict[str, str]


@dataclass(frozen=True)
class Warmed:
    modules: tuple[str, ...]  # top-level names that are already imported
    path: tuple[str, ...]  # where packages are installed


@dataclass(frozen=True)
class Forked:
    pid: int
