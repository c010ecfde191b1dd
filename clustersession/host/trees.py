"""Ending a whole process tree, and what it leaves in shared memory."""

import glob
import os
import signal
from collections.abc import Iterable

from clustersession.host.processes import Process, proc_file, send_signal
from clustersession.model.debug import log_and_ignore

# These unlink the tree's shared memory once the rest of it is dead, and then exit.
_CLEANERS = (b"resource_tracker", b"torch_shm_manager")
CLEANER_SECONDS = 4.0


def kill_all(processes: Iterable[Process], *, spare_cleaners: bool) -> None:
    for process in processes:
        if spare_cleaners and is_cleaner(process):
            send_signal(process, signal.SIGCONT)
        else:
            send_signal(process, signal.SIGKILL)


def is_cleaner(process: Process) -> bool:
    command = proc_file(process.pid, "cmdline")
    return any(name in command for name in _CLEANERS)


def remove_shared_tensors(pids: Iterable[int]) -> None:
    """Remove the segments that these dead processes were killed in the middle of sharing."""
    owners = {str(pid) for pid in pids}
    for path in glob.glob("/dev/shm/torch_*_*"):
        if path.split("_")[1] in owners:
            with log_and_ignore(OSError):
                os.unlink(path)
