"""Process groups that have a rank and a size but no peers, so their collectives return at once.

A rank that starts late runs the script's set-up on one, since the others are long past it.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d

from clustersession.integrations.patching import wrap
from clustersession.model.specs import FIRST_SIZE_VARIABLE
from clustersession.protocol.rank import NCCL_READ_ONCE

_NAME = "clustersession-fake"
_hidden: list[Any] = []  # the default groups that fake groups have replaced
_of_meshes: dict[Any, Sequence[int]] = {}  # those that a device mesh may use, and their ranks
_scripts_depth: list[int] = []  # the places in `_hidden` at which `begin_for_script` was called


def is_active() -> bool:
    return bool(_hidden)


def begin(rank: int, size: int) -> None:
    """Make a fake group the default group, until `end`."""
    _hidden.append(dist.group.WORLD)
    dist.group.WORLD = _make(rank, range(size))


def begin_for_script(rank: int, size: int) -> None:
    """Like `begin`, for a script that may build device meshes, and go on using earlier ones."""
    begin(rank, size)
    _name_for_meshes(dist.group.WORLD, range(size))
    for group, ranks in _of_meshes.items():
        _register(group, ranks)
    _scripts_depth.append(len(_hidden))


def end() -> None:
    groups = [dist.group.WORLD]
    if _scripts_depth[-1:] == [len(_hidden)]:
        _scripts_depth.pop()
        groups += _of_meshes
    world: Any = c10d._world
    for registry in (world.pg_map, world.pg_names, world.pg_group_ranks, world.pg_backend_config):
        for group in groups:
            registry.pop(group, None)
    dist.group.WORLD = _hidden.pop()


def _make(own: int, ranks: Sequence[int]) -> Any:
    rank, size = ranks.index(own), len(ranks)
    group: Any = dist.ProcessGroup(dist.HashStore(), rank, size)
    fake: Any = torch._C._distributed_c10d.FakeProcessGroup
    backend, kind = fake._create_internal(rank, size), dist.ProcessGroup.BackendType.CUSTOM
    group._set_default_backend(kind)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), kind, backend)
    _register(group, ranks)
    return group


def _register(group: Any, ranks: Sequence[int]) -> None:
    world: Any = c10d._world
    world.pg_map[group], world.pg_names[group] = ("gloo", group.get_group_store()), _NAME
    world.pg_group_ranks[group] = {each: number for number, each in enumerate(ranks)}
    world.pg_backend_config[group] = "cpu:gloo,cuda:gloo"
    if group in _of_meshes:  # a mesh finds its groups by name
        torch._C._distributed_c10d._unregister_process_group(group.group_name)
        torch._C._distributed_c10d._register_process_group(group.group_name, group)


def _name_for_meshes(group: Any, ranks: Sequence[int]) -> None:
    group._set_group_name(f"{_NAME}-{len(_of_meshes)}")
    _of_meshes[group] = ranks
    _register(group, ranks)


def end_all() -> None:
    while is_active():
        end()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Torch's collectives return what they are given."""
    begin(0, 1)
    try:
        yield
    finally:
        end()


@contextlib.contextmanager
def as_rank(rank: int, size: int) -> Iterator[None]:
    """Both torch and the environment say that this process is that rank."""
    before = {name: os.environ[name] for name in ("RANK", "WORLD_SIZE")}
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    begin(rank, size)
    try:
        yield
    finally:
        end()
        os.environ.update(before)


def install(_imported: ModuleType) -> None:
    """Have the script of a rank that starts late get a fake group where it asks for a group."""
    if getattr(dist.init_process_group, "offers_fake_group", False):
        return
    for name, value in NCCL_READ_ONCE.items():  # before the script's own first communicator
        os.environ.setdefault(name, value)
    wrap(dist, "init_process_group", _init_process_group)
    vars(dist.init_process_group).update(offers_fake_group=True)
    wrap(dist, "new_group", _new_group)
    wrap(device_mesh, "new_group", _new_mesh_group)
    wrap(dist, "destroy_process_group", _destroy_process_group)
    wrap(dist, "broadcast_object_list", _broadcast_object_list)


def _init_process_group(original: Callable[..., None], *args: Any, **keywords: Any) -> None:
    starts_late = FIRST_SIZE_VARIABLE in os.environ
    if starts_late and "store" not in keywords:  # the loop's own groups bring a store
        begin_for_script(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    else:
        original(*args, **keywords)


def _new_group(original: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    return dist.group.WORLD if is_active() else original(*args, **keywords)


def _new_mesh_group(original: Callable[..., Any], *, ranks: list[int], **keywords: Any) -> Any:
    """FSDP takes the size of a shard from it, so the default group would not do."""
    if not is_active():
        return original(ranks=ranks, **keywords)
    if dist.get_rank() not in ranks:
        return None
    group = _make(dist.get_rank(), ranks)
    _name_for_meshes(group, ranks)
    return group


def _destroy_process_group(original: Callable[..., None], group: Any = None) -> None:
    if not is_active():
        original(group)
    elif group is None:
        end()


def _broadcast_object_list(original: Callable[..., None], *args: Any, **keywords: Any) -> None:
    """On a fake group it would unpickle whatever an empty buffer holds."""
    if not is_active():
        original(*args, **keywords)
