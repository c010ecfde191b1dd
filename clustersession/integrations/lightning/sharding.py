"""ModelParallelStrategy, for a model that `configure_model` shards with `fully_shard` alone."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from clustersession.integrations import job
from clustersession.integrations.patching import wrap


def install(package: ModuleType) -> None:
    wrap(
        sys.modules[package.strategies.ModelParallelStrategy.__module__],
        "_setup_device_mesh",
        _mesh,
    )


def is_asked_for(trainer: Any) -> bool:
    return type(trainer.strategy).__name__ == "ModelParallelStrategy"


def show_mesh(trainer: Any) -> None:
    """The script's own mesh has gone with its process group."""
    world, kind = dist.group.WORLD, trainer.strategy.root_device.type
    assert world is not None
    mesh = DeviceMesh.from_group(world, kind, mesh_dim_names=("data_parallel",))
    trainer.strategy._device_mesh = trainer.lightning_module._device_mesh = mesh


def _mesh(
    original: Callable[..., Any], data_size: int, tensor_size: int, world_size: int, device: Any
) -> Any:
    """A later fit or test gets a mesh of the ranks that there are by then."""
    if job.first_size() and tensor_size == 1 and data_size == world_size:
        data_size = world_size = dist.get_world_size()
    return original(data_size, tensor_size, world_size, device)
