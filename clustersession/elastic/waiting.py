"""Waits for gloo in a way that can be given up.

Gloo never wakes an operation that was on the wire when its connection ended, so cutting the
sockets is not enough. A thread is left to wait for such a one, and holds its process group, which
could not be destroyed.
"""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from clustersession.model.debug import log_and_ignore

_DIRECTLY = timedelta(seconds=0.1)  # after that, a thread's cost does not count
_POLL_SECONDS = 0.02

Check = Callable[[], None]  # raises once the wait is in vain


def for_collectives(works: Sequence[Any], check: Check) -> None:
    with log_and_ignore(RuntimeError):  # a real failure comes again below
        for work in works:
            work.wait(_DIRECTLY)
        return
    for_any(works, check)


def for_any(works: Sequence[Any], check: Check) -> None:
    """Also for sends and receives, whose own time-outs would end the connection."""
    over, failures = threading.Lock(), []

    def wait(_group: object) -> None:
        try:
            for work in works:
                work.wait()
        except RuntimeError as error:
            failures.append(error.with_traceback(None))
        over.release()

    over.acquire()
    threading.Thread(target=wait, args=(dist.group.WORLD,), daemon=True).start()
    while not over.acquire(timeout=_POLL_SECONDS):
        check()
    if failures:
        raise failures.pop()
