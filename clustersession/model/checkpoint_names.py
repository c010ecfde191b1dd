"""What a checkpoint's file name says about it."""

import re
from dataclasses import dataclass

KEPT = 3
SESSION_VARIABLE = "CLUSTERSESSION_SESSION_CHECKPOINTS"  # for loops that name no folder
NODE_VARIABLE = "CLUSTERSESSION_NODE_CHECKPOINTS"  # in its place, where a node does not see it
NODE_FOLDER = ".session-checkpoints"  # among the node's copies
PATTERN = "job-*-attempt-*-step-*.pt"
_NAME = re.compile(r"job-(.+)-attempt-(\d+)-step-(\d+)(?:-edit-(\d+))?\.pt")


@dataclass(frozen=True, order=True)
class CheckpointName:
    """The later of two is the greater."""

    step: int
    edit: int
    attempt: int
    job: str

    def __str__(self) -> str:
        edit = f"-edit-{self.edit}" if self.edit else ""
        return f"job-{self.job}-attempt-{self.attempt}-step-{self.step:08}{edit}.pt"


def read_name(file: str) -> CheckpointName | None:
    found = _NAME.fullmatch(file)
    return found and CheckpointName(int(found[3]), int(found[4] or 0), int(found[2]), found[1])


def session_folder(session: str, session_id: str) -> str:
    """Its name is unique, so a node that finds it shares it with the controller."""
    return f"{session}/checkpoints-{session_id}"


def job_folder(above: str, job: int) -> str:
    return f"{above}/job-{job}"


def run_id(session_id: str, job: int) -> str:
    """An id that is the same for every attempt of a job, and for no other job."""
    return f"{session_id}-{job}"
