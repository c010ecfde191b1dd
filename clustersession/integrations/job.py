"""Whether this job's training is carried by the loop, and how the loop takes over from the script.

The job's first size is the number of logical ranks for all of its life.
"""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d as c10d

from clustersession.elastic import supervision, torch_private
from clustersession.elastic.supervision import supervisor
from clustersession.integrations import attributes, fake_group, peers
from clustersession.model import specs
from clustersession.model.errors import ClusterError
from clustersession.rank import frameworks, preemption


class Unsupported(Exception):
    """The set-up cannot be carried exactly. The message completes "..., since"."""


@dataclass
class _Carried:
    first_size: int = 0  # known once a training has been carried
    passes: int = 0  # of the loop, that such trainings have made
    is_ordinary: bool = False


_carried = _Carried()


def is_wanted() -> bool:
    is_on = os.environ.get(specs.ELASTIC_VARIABLE) != "0"
    return is_on and not _carried.is_ordinary


def first_size() -> int:
    """0 until the job has carried a training."""
    return _carried.first_size or int(os.environ.get(specs.FIRST_SIZE_VARIABLE, "0"))


def logical_size() -> int:
    return first_size() or int(os.environ["WORLD_SIZE"])


def scripts_rank() -> int:
    return int(os.environ["RANK"])


def joins_others() -> bool:
    """Whether this process was started to get its state from ranks that hold it."""
    return specs.JOINING_VARIABLE in os.environ and not supervisor().status.holds


def is_late() -> bool:
    """Whether it has started after the job's training did, and has not joined it yet."""
    return bool(first_size()) and is_alone()


def is_alone() -> bool:
    """Whether it has no other rank to talk to."""
    return fake_group.is_active() or not dist.is_initialized()


def rank_and_size() -> tuple[int, int]:
    """This process's rank, and the number of ranks that there are now."""
    return (0, 1) if is_alone() else (dist.get_rank(), dist.get_world_size())


def gather(value: object) -> list[Any]:
    """Every rank's value, whether the group is the script's or the loop's."""
    if is_alone():
        return [value]
    if supervisor().group:
        return peers.gather(value)
    if dist.get_backend() == "gloo":
        return peers.gather(value, dist.group.WORLD)
    group = dist.new_group(backend="gloo")
    values = peers.gather(value, group)
    dist.destroy_process_group(group)
    return values


def check_version(package: str, version: str, tested: Collection[str]) -> None:
    if ".".join(version.split(".")[:2]) not in tested:
        raise Unsupported(f"{package} is {version}, and only {' and '.join(tested)} are supported")


def check_training(model: nn.Module, optimizer: Any, asks_for_fsdp: bool = False) -> None:
    """What holds for every framework."""
    own, kind = set(model.parameters()), type(optimizer)
    if supervisor().passes != _carried.passes:
        raise Unsupported("the job has run an elastic.Loop of its own")
    if not fake_group.is_active() and not supervisor().group and _has_subgroups(model):
        raise Unsupported("the script has made process groups of its own")
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        raise Unsupported("SyncBatchNorm needs the whole batch in one forward pass")
    if not asks_for_fsdp and any(map(attributes.is_sharded, own)):
        raise Unsupported("the script has sharded the model by itself")
    devices = {parameter.device for parameter in own}
    kinds = {device.type for device in devices} - {"cpu", "cuda"}
    if kinds - {"meta"} if asks_for_fsdp else kinds or len(devices) != 1:
        raise Unsupported("the model is not on one CPU or one CUDA GPU")
    if not any(parameter.requires_grad for parameter in own):
        raise Unsupported("the model has no parameter to train")
    if not isinstance(optimizer, torch.optim.Optimizer) or kind.__module__.startswith(
        "torch.distributed"
    ):
        raise Unsupported(f"the state of {kind.__name__} cannot be sent to another rank")
    if asks_for_fsdp and kind.__module__.startswith(("bitsandbytes.", "torchao.")):
        raise Unsupported(f"the state of {kind.__name__} cannot be split anew")
    if any(p not in own for group in optimizer.param_groups for p in group["params"]):
        raise Unsupported("the optimizer has a parameter that is not the model's")


def check_sharding(model: nn.Module) -> None:
    """Once the framework has sharded the model."""
    from clustersession.elastic.sharding import adoption  # slow to import

    adoption.reshard(model)
    size = dist.get_world_size() if dist.is_initialized() else 1
    if reason := not adoption.is_adopted(model) and adoption.obstacle(model, size):
        raise Unsupported(reason)


def is_supported(check: Callable[[], None]) -> bool:
    """All ranks call this. If the check fails on one, the job is an ordinary one, and says so."""
    try:
        check()
        problem = ""
    except Unsupported as error:
        problem = str(error)
    reason = next(filter(None, gather(problem)), "")
    if not reason:
        return True
    if is_late():
        raise ClusterError(f"A rank that starts late cannot run this Trainer, since {reason}.")
    _carried.is_ordinary = not is_in_cell()  # a later cell may try again
    frameworks.say_ordinary(reason)
    return False


def take_over(size: int) -> None:
    """End the process group that the script has made, so that the loop can make its own."""
    gather(None)  # every rank has finished with it
    fake_group.end_all()
    current = supervisor().for_training()  # which ends a cell's own group
    if dist.is_initialized() and current.group is None:
        supervision.inherit_store(int(os.environ["MASTER_PORT"]), c10d._get_default_store())
        torch_private.forget_groups()
    current.status = replace(current.status, first_size=size)
    preemption.outlive_notice()  # the framework's own handler may have been in the way so far
    current.on_job_end.add(_forget)
    _carried.first_size = size
    _carried.passes += 1


def is_in_cell() -> bool:
    return supervisor().is_in_cell


def _has_subgroups(model: nn.Module) -> bool:
    """Beside NCCL, a cell's ranks have a second group that is not the script's."""
    has_control = is_in_cell() and dist.is_initialized() and dist.get_backend() != "gloo"
    groups = list(torch_private.groups_by_name().values())
    if any(map(attributes.is_sharded, model.parameters())):  # the loop makes its meshes anew
        groups = [group for group in groups if not group.group_desc.startswith("mesh_")]
    return len(groups) > 1 + has_control


def _forget() -> None:
    """A cell worker's process outlives its job."""
    fake_group.end_all()
    vars(_carried).update(vars(_Carried()))
