"""What the scheduler knows of files, and the transfers that it asks for. The bytes bypass it.

A job's files have a version: the id of its newest worker. A worker may start once its node has a
version that is at least its own id. A version is staged only after what the ranks wrote before it
has been collected, so all the ranks of an attempt start from the same files.
"""

from dataclasses import dataclass, field
from typing import Literal

from clustersession.model.specs import Allocation


@dataclass(frozen=True)
class UploadSpec:
    id: int
    source: str
    target: str
    folder: str  # the folder that a relative target lies in
    node: str | None  # None is every node, those that come later included
    time: float


@dataclass(frozen=True)
class Stage:
    """Find out where the node sees the job's folder, and bring a copy of it up to date."""

    node: str
    job: int
    folder: str
    version: int
    outputs: tuple[str, ...]
    running: bool  # some ranks of the job are at work there already


@dataclass(frozen=True)
class Collect:
    """Fetch what a job has written on a node."""

    node: str
    job: int
    folder: str
    version: int
    outputs: tuple[str, ...]
    checkpoints: str
    running: bool  # ranks may be writing in that folder
    final: bool  # the job has no ranks there, so this is all of it
    ended: bool  # nor will it have any again, on any node
    leaving: bool  # the node is being released


@dataclass(frozen=True)
class BackUpCheckpoint:
    """Put the node's newest checkpoint where it will outlive the node."""

    node: str
    job: int
    folder: str
    checkpoints: str
    steps: int


@dataclass(frozen=True)
class RestoreCheckpoint:
    """Send the newest checkpoint to the node of a rank 0 that has to resume."""

    node: str
    job: int
    folder: str
    checkpoints: str
    attempt: int


@dataclass(frozen=True)
class Deliver:
    node: str
    upload: UploadSpec
    again: bool  # nobody asked for it this time, so what jobs have changed there stays


@dataclass(frozen=True)
class EndProcesses:
    """End the processes of a node that is leaving, so that its files stand still."""

    node: str
    keep_files: bool


@dataclass(frozen=True)
class KeepDisk:
    """Whether a rented node's disk is to outlive it."""

    node: str
    keep: bool


JobTask = Stage | Collect | BackUpCheckpoint | RestoreCheckpoint
FileTask = JobTask | Deliver | EndProcesses | KeepDisk
# The node did not answer, or a file cannot be read or written, or its allocation is over.
FailureCause = Literal["link", "file", "gone"]


@dataclass(frozen=True)
class StartTransfer:
    id: int
    task: FileTask


@dataclass(frozen=True)
class CancelTransfer:
    id: int


@dataclass(frozen=True)
class TransferDone:
    id: int = 0
    path: str = ""  # where the node sees the task's folder
    files: int = 0  # how many were fetched
    saved: int | None = None  # the steps in a checkpoint that is now safe
    missing: tuple[str, ...] = ()  # outputs of which nothing has come home
    fingerprint: str = ""  # of an upload's source
    disk: str = ""  # the provider's name for it


@dataclass(frozen=True)
class TransferFailed:
    id: int
    cause: FailureCause
    reason: str
    progressed: bool = False  # some data moved first


@dataclass(frozen=True)
class UploadAsked:
    source: str
    target: str
    folder: str
    node: str | None


@dataclass(frozen=True)
class UploadWithdrawn:
    id: int


@dataclass(frozen=True)
class FolderUsed:
    """Workers that outlive jobs, such as those of cells, have begun to work in a copy."""

    node: str
    folder: str
    path: str


FileEvent = TransferDone | TransferFailed | UploadAsked | UploadWithdrawn | FolderUsed


@dataclass
class Transfer:
    """A task that is under way, or that has failed and will be tried again."""

    id: int
    task: FileTask
    started_at: float
    retry_at: float | None = None  # None while it is under way
    failures: int = 0
    failing_since: float = 0.0
    cause: FailureCause | None = None  # of the last failure
    reason: str = ""


@dataclass
class JobCopy:
    """One job's files on one node. It outlives the job for as long as it holds results."""

    job: int
    folder: str
    outputs: tuple[str, ...] = ()
    staged: int = 0  # the version that it has
    refusal: str | None = None  # why that version could not be sent
    collected: int = 0  # what was written there before this version is home
    has_results: bool = False  # ranks may have written something that is not home yet
    problem: str | None = None  # why some of that cannot be fetched
    fetch_at: float = 0.0  # next, while its ranks run
    interval: float = 0.0
    missing: tuple[str, ...] | None = None  # outputs, after its last fetch
    checkpoints: str = ""
    backed_up: int | None = None  # steps
    restored: int = 0  # the attempt that has been sent its checkpoint


@dataclass
class NodeFiles:
    """A node's files. The record outlives the node while results can still be fetched."""

    allocation: Allocation
    paths: dict[str, str] = field(default_factory=dict)  # by folder; the same, if it is shared
    copies: list[JobCopy] = field(default_factory=list)
    uploads: list[int] = field(default_factory=list)  # the ones that it has
    disk_kept: bool = False
    disk: str = ""
    abrupt: bool = False  # it was lost or killed, so nothing waits long for it
    processes_ended: bool = False
    left_behind: bool = False  # it was released with results
    last_try: bool = False  # the session is stopping, so fetch once more

    @property
    def has_results(self) -> bool:
        return any(copy.has_results for copy in self.copies)

    def copy_for(self, job: int, folder: str) -> JobCopy | None:
        return next((c for c in self.copies if (c.job, c.folder) == (job, folder)), None)


@dataclass
class UploadRecord:
    spec: UploadSpec
    first_nodes: list[str]  # those that were there when it was issued
    fingerprint: str = ""
    again: bool = False


@dataclass
class Files:
    nodes: dict[str, NodeFiles] = field(default_factory=dict)
    transfers: dict[str, Transfer] = field(default_factory=dict)  # by `key_of` their task
    transfers_made: int = 0
    uploads: list[UploadRecord] = field(default_factory=list)
    uploads_made: int = 0
    released: list[str] = field(default_factory=list)  # nodes whose release has been decided
    left_behind: dict[str, str] = field(default_factory=dict)  # by node: what is where, and why

    def transfer(
        self, kind: type[FileTask], node: str, job: int = 0, folder: str = ""
    ) -> Transfer | None:
        return self.transfers.get(f"{kind.__name__} {node} {job} {folder}")


def key_of(task: FileTask) -> str:
    """Two tasks with one key never run at once."""
    job, folder = (task.job, task.folder) if isinstance(task, JobTask) else (0, "")
    return f"{type(task).__name__} {task.node} {job} {folder}"
