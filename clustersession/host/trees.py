"""Ending a whole process tree, and what it leaves in shared memory."""

import glob
import os
import signal
from collections.abc import Iterable

from clustersession.host.processes import Process, proc_file, send_signal
from clustersession.model.debug import log_and_ignore

# These unlink the tree's shared memory once the rest of it is dead, and then exit.
_JANITORS = (b"resource_tracker", b"torch_shm_manager")
JANITOR_SECONDS = 4.0


def kill_all(processes: Iterable[Process], *, spare_janitors: bool) -> None:
    for process in processes:
        if spare_janitors and is_janitor(process):
            send_signal(process, signal.SIGCONT)
        else:
            send_signal(process, signal.SIGKILL)


def is_janitor(process: Process) -> bool:
    command = proc_file(process.pid, "cmdline")
    return any(name in command for name in _JANITORS)


def remove_shared_tensors(pids: Iterable[int]) -> None:
    """Remove the segments that these dead processes were killed in the middle of sharing."""
    owners = {str(pid) for pid in pids}
    for path in glob.glob("/dev/shm/torch_*_*"):
        if path.split("_")[1] in owners:
            with log_and_ignore(OSError):
                os.unlink(path)
