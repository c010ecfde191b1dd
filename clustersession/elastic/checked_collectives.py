"""Makes a script's own NCCL collectives raise when they were aborted, as gloo's do.

Otherwise the script would go on with a partial sum, and store it in its state or act on it. A step
needs no such check, since all of it is confirmed before its update. Everything else does: `every`
functions, edits, and the code between steps.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

# Methods of ProcessGroup that all ranks call together. Their names differ between torch releases.
_PREFIXES = (
    *("allreduce", "allgather", "_allgather", "all_gather", "alltoall", "all_to_all"),
    *("reduce", "_reduce_scatter", "broadcast", "gather", "scatter", "barrier"),
)


class _ThreadState(threading.local):
    group: dist.ProcessGroup | None = None
    confirm: Callable[[], None] | None = None
    is_suspended = False


_state = _ThreadState()


def start(group: dist.ProcessGroup, confirm: Callable[[], None]) -> None:
    """From now on, this thread calls `confirm` after each of its collectives on the group."""
    group_class: type = type(group)
    _patch(group_class)
    _state.group, _state.confirm, _state.is_suspended = group, confirm, False


def stop() -> None:
    _state.group = _state.confirm = None


def is_active() -> bool:
    return _state.group is not None and not _state.is_suspended


def suspend() -> None:
    _state.is_suspended = True


def resume() -> None:
    _state.is_suspended = False


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For a run of collectives whose results are used only after one confirmation of them all."""
    before, _state.is_suspended = _state.is_suspended, True
    try:
        yield
    finally:
        _state.is_suspended = before


@functools.cache
def _patch(group_class: type) -> None:
    for name, method in list(vars(group_class).items()):
        if name.startswith(_PREFIXES):
            setattr(group_class, name, _checked(method))


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(group: dist.ProcessGroup, *args: Any, **keywords: Any) -> Any:
        work = method(group, *args, **keywords)
        if group is _state.group and _state.confirm and not _state.is_suspended:
            if work is not None:
                work.wait()
            _state.confirm()
        return work

    return checked
