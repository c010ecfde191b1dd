"""Every use that the elastic loop and cells make of torch's private interfaces."""

import atexit
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import Variable
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from clustersession.model import versions

versions.require("torch", torch.__version__, "cells and the elastic loop")

_CLOSING_SECONDS = 2.0
_closing = weakref.WeakSet[threading.Thread]()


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


def begin_iteration(model: DistributedDataParallel) -> None:
    """DDP does this only before a pass that it reduces, so a static graph miscounts the others."""
    model.reducer.prepare_for_forward()


def has_traced_graph(model: DistributedDataParallel) -> bool:
    """Whether a static graph has had its first backward pass."""
    return model._static_graph_delay_allreduce_enqueued


def ignored_by_ddp(module: nn.Module) -> list[str]:
    return list(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """Its own, with those that are None."""
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def members_of(module: nn.Module) -> list[dict[str, Any]]:
    """The dictionaries that hold its submodules and its parameters."""
    return [module._modules, module._parameters]


def groups_by_name() -> dict[str, Any]:
    return {name: group for group, name in list(c10d._world.pg_names.items())}


def name_of(group: Any) -> str | None:
    return c10d._world.pg_names.get(group)


def operation_counter(group: Any) -> Callable[[], int]:
    """With gloo it counts sends and receives as well as collectives."""
    counters = [backend._get_sequence_number_for_group for backend in _backends(group)]
    return lambda: sum([count() for count in counters])


def around_new_groups(
    around: Callable[[], contextlib.AbstractContextManager[None]],
    after: Callable[[dist.ProcessGroup], None],
) -> None:
    """Create every process group inside `around()`, and pass it to `after` on its members."""
    create = c10d._new_process_group_helper

    @functools.wraps(create)
    def create_and_tell(*args: Any, **keywords: Any) -> Any:
        with around():
            group, store = create(*args, **keywords)
        if isinstance(group, dist.ProcessGroup):
            after(group)
        return group, store

    c10d._new_process_group_helper = create_and_tell


def check_reduction_finished(model: DistributedDataParallel) -> None:
    """Raises torch's own explanation if some parameter got no gradient."""
    model._check_reducer_finalized()


def after_backward(call: Callable[[], None]) -> None:
    """From inside a backward pass: call this at its end, after all that is queued so far."""
    Variable._execution_engine.queue_callback(call)


def tensor_from(storage: object, shape: torch.Size, dtype: torch.dtype) -> tuple[Any, ...]:
    """How `torch.save` pickles a contiguous tensor that has a storage to itself."""
    strides = torch.empty(shape, device="meta").stride()
    return torch._utils._rebuild_tensor_v3, (storage, 0, (*shape,), strides, False, {}, dtype)


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    c10d._set_pg_timeout(timeout, group)


def another_connection(store: Any) -> dist.Store:
    connection: dist.Store = store.clone()
    return connection


def forget_groups(in_background: bool = False) -> None:
    """Group names come from a counter, which a failed start leaves ahead of a fresh process's.

    Gloo takes 20 ms to end its threads, which can happen `in_background`.
    """
    if dist.is_initialized():
        # A backend's destructor joins threads that may need the interpreter's lock. It releases
        # that lock only when Python drops the last reference, so we hold one until the end.
        backends = [_backends(group) for group in c10d._world.pg_map]
        dist.destroy_process_group()
        if in_background:
            _closing.add(thread := threading.Thread(target=backends.clear, daemon=True))
            thread.start()
        else:
            backends.clear()
    c10d._world.group_count = 0


@atexit.register
def _finish_closing() -> None:
    """A destructor must not end during Python's own. One that gloo has stuck never ends at all."""
    for thread in list(_closing):
        thread.join(_CLOSING_SECONDS)


def skip_shutdown(group: dist.ProcessGroup) -> None:
    """Have `forget_groups` drop this group without the orderly shutdown of its backends."""
    del c10d._world.pg_names[group]


def nccl_backend(group: Any) -> Any:
    """None for a group that does not use NCCL."""
    cuda = torch.device("cuda")
    if not dist.is_nccl_available() or cuda not in group._device_types:
        return None
    backend = group._get_backend(cuda)
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    return backend if isinstance(backend, dist.ProcessGroupNCCL) else None


def nccl_backends() -> dict[dist.ProcessGroup, Any]:
    """Of every group that uses NCCL. It only reads the registry, so any thread may call it."""
    found = {group: nccl_backend(group) for group in list(c10d._world.pg_names)}
    return {group: backend for group, backend in found.items() if backend is not None}


def functional_result_class() -> Any:
    """The tensor that a functional collective returns, as do those of a DTensor."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return AsyncCollectiveTensor


def has_failed(backend: Any) -> bool:
    return bool(backend.get_error() != torch._C._distributed_c10d.ErrorType.SUCCESS)


def count_collectives(backend: Any) -> int:
    return int(backend._get_sequence_number_for_group())


def forget_unscaling(scaler: Any) -> None:
    """A scaler refuses to unscale twice in a step, and a step that is redone would do so."""
    getattr(scaler, "_per_optimizer_states", {}).clear()


def _backends(group: Any) -> set[Any]:
    return {group._get_backend(device) for device in group._device_types}
