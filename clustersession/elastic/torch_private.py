"""Every use that the elastic loop makes of torch's private interfaces."""

import contextlib
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel


def detach_reducer(model: DistributedDataParallel) -> None:
    """Without this, the old wrapper's hooks fire in the new wrapper's backward pass."""
    model._remove_autograd_hooks()


def check_reduction_finished(model: DistributedDataParallel) -> None:
    """Raises torch's own explanation if some parameter got no gradient."""
    model._check_reducer_finalized()


def set_timeout(timeout: timedelta) -> None:
    c10d._set_pg_timeout(timeout)


def forget_groups() -> None:
    """Group names come from a counter, which a failed start leaves ahead of a fresh process's."""
    if dist.is_initialized():
        dist.destroy_process_group()
    c10d._world.group_count = 0


def abort_nccl() -> None:
    """Frees a thread that waits on the GPU for a collective. Call it from another."""
    with contextlib.suppress(RuntimeError, ValueError, AssertionError):
        c10d._abort_process_group()


def forget_unscaling(scaler: Any) -> None:
    """A scaler refuses to unscale twice in a step, and a step that is redone would do so."""
    getattr(scaler, "_per_optimizer_states", {}).clear()
