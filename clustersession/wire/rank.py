"""Messages between an agent and its workers, and the files in a worker's folder."""

from dataclasses import dataclass

from clustersession.model.specs import Program
from clustersession.model.status import LoopStatus

SOCKET = "agent.sock"
LAUNCH = "launch"
REPORTS = "reports"
FOLDER_VARIABLE = "CLUSTERSESSION_WORKER"
OURS_VARIABLE = "CLUSTERSESSION_CHOSEN"  # names the interface variables that the user left to us


@dataclass(frozen=True)
class Launch:
    program: Program
    code_path: str
    result_parcel: str


@dataclass(frozen=True)
class Raised:
    traceback: str


@dataclass(frozen=True)
class Deliver:
    """Send the file of this name, in the worker's folder, to the controller."""

    parcel: str


FromWorker = Raised | Deliver | LoopStatus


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
