"""Every use that the elastic loop and cells make of torch's private interfaces."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import Variable
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel import distributed as ddp

from clustersession.model import versions
from clustersession.model.debug import log_and_ignore

versions.require("torch", torch.__version__, "cells and the elastic loop")
_HAS_INIT_SYNC = "init_sync" in inspect.signature(DistributedDataParallel).parameters  # from 2.7
_INIT_SYNC = ("_verify_param_shape_across_processes", "_sync_module_states")


def build_unsynchronised(
    model: DistributedDataParallel, module: torch.nn.Module, options: dict[str, Any]
) -> None:
    """Run DDP's constructor without its comparing and copying of the ranks' weights."""
    if _HAS_INIT_SYNC:
        DistributedDataParallel.__init__(model, module, init_sync=False, **options)
        return
    real = {name: vars(ddp)[name] for name in _INIT_SYNC}
    vars(ddp).update(dict.fromkeys(real, lambda *_, **__: None))
    try:
        DistributedDataParallel.__init__(model, module, **options)
    finally:
        vars(ddp).update(real)


def detach_reducer(model: DistributedDataParallel) -> None:
    """Without this, the old wrapper's hooks fire in the new wrapper's backward pass."""
    model._remove_autograd_hooks()


def can_rebind(model: DistributedDataParallel) -> bool:
    """Whether `rebind` would give it back all that it has."""
    unusual = model._comm_hooks or model._delay_all_reduce_params or model.static_graph
    return model.process_group is dist.group.WORLD and not unusual


def release(model: DistributedDataParallel) -> None:
    detach_reducer(model)
    vars(model).update(reducer=None, logger=None, process_group=None)


def rebind(model: DistributedDataParallel) -> None:
    """To the default group, without communicating, as if it had just been unpickled."""
    fresh = {"_has_rebuilt_buckets": False, "require_backward_grad_sync": True}
    model.__setstate__(fresh)


def groups_by_name() -> dict[str, Any]:
    return {name: group for group, name in list(c10d._world.pg_names.items())}


def name_of(group: Any) -> str | None:
    return c10d._world.pg_names.get(group)


def operation_counter(group: Any) -> Callable[[], int]:
    """With gloo it counts sends and receives as well as collectives."""
    counters = [backend._get_sequence_number_for_group for backend in _backends(group)]
    return lambda: sum([count() for count in counters])


def around_new_groups(watch: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    create = c10d._new_process_group_helper

    @functools.wraps(create)
    def watched(*args: Any, **keywords: Any) -> Any:
        with watch():
            return create(*args, **keywords)

    c10d._new_process_group_helper = watched


def check_reduction_finished(model: DistributedDataParallel) -> None:
    """Raises torch's own explanation if some parameter got no gradient."""
    model._check_reducer_finalized()


def after_backward(call: Callable[[], None]) -> None:
    """From inside a backward pass: call this at its end, after all that is queued so far."""
    Variable._execution_engine.queue_callback(call)


def set_timeout(timeout: timedelta) -> None:
    c10d._set_pg_timeout(timeout)


def forget_groups() -> None:
    """Group names come from a counter, which a failed start leaves ahead of a fresh process's."""
    if dist.is_initialized():
        # In torch 2.6, a group that dies with its backend holds the interpreter's lock while it
        # joins gloo's threads, which may need that lock. A backend that dies alone lets go of it.
        backends = [_backends(group) for group in c10d._world.pg_names]
        dist.destroy_process_group()
        backends.clear()
    c10d._world.group_count = 0


def abort_nccl() -> None:
    """Frees a thread that waits on the GPU for a collective. Call it from another."""
    with log_and_ignore(RuntimeError, ValueError, AssertionError):
        c10d._abort_process_group()


def forget_unscaling(scaler: Any) -> None:
    """A scaler refuses to unscale twice in a step, and a step that is redone would do so."""
    getattr(scaler, "_per_optimizer_states", {}).clear()


def _backends(group: Any) -> set[Any]:
    return {group._get_backend(device) for device in group._device_types}
