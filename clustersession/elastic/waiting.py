"""Waits for gloo in a way that can be given up.

Gloo never wakes an operation that was in flight when its connection ended, so cutting the
sockets is not enough. A thread is left behind to wait for such an operation. It keeps the process
group alive, since the group's destructor would block too. Never pass NCCL's work to this module:
a wait for it that times out aborts the communicator.
"""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from clustersession.model.debug import log_and_ignore

_DIRECT_WAIT = timedelta(seconds=0.1)  # beside a longer wait, starting a thread costs nothing
_POLL_SECONDS = 0.02

Check = Callable[[], None]  # raises once the wait should be given up


def for_collectives(works: Sequence[Any], check: Check, group: object = None) -> None:
    with log_and_ignore(RuntimeError):  # a real failure is raised again below
        for work in works:
            work.wait(_DIRECT_WAIT)
        return
    for_any(works, check, group)


def for_any(works: Sequence[Any], check: Check, group: object = None) -> None:
    """Also for sends and receives, whose own time-outs would end the connection."""
    running, failures = threading.Lock(), []

    def wait(_group: object) -> None:
        remaining = iter(works)
        try:
            for work in remaining:
                work.wait()
        except RuntimeError as error:
            failures.append(error.with_traceback(None))
        running.release()
        for work in remaining:  # one that follows a failure may be the one that never wakes
            with log_and_ignore(RuntimeError):
                work.wait()

    running.acquire()
    threading.Thread(target=wait, args=(group or dist.group.WORLD,), daemon=True).start()
    while not running.acquire(timeout=_POLL_SECONDS):
        check()
    if failures:
        raise failures.pop()
