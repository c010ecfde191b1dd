"""Reads how a framework has sharded a model, so that the loop can do the same at any size."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from clustersession.elastic.sharding import fsdp_private
from clustersession.elastic.sharding.options import FSDP
from clustersession.elastic.sharding.shards import Place

STRATEGY_ATTRIBUTE = "_clustersession_strategy"  # on the model: that of its latest loop


class FSDPUnit(NamedTuple):
    """The arguments of one call of `fully_shard`."""

    modules: tuple[nn.Module, ...]
    options: dict[str, Any]


class AdoptedFSDP(FSDP):
    """The shards that the model has now are the loop's start.

    Args:
        model: One for which `obstacle` finds none.
        has_values: False for a rank that has sharded the model without its peers.
    """

    def __init__(self, model: nn.Module, has_values: bool) -> None:
        reshard(model)
        self.units = [
            FSDPUnit(fsdp_private.modules_of(it), fsdp_private.options_of(it))
            for it in _first_modules(model)
        ]
        self.mesh = next(it for it in model.parameters() if isinstance(it, DTensor)).device_mesh
        self.place = Place(self.mesh.get_local_rank(self.mesh.ndim - 1), self.mesh.shape[-1])
        self.has_values = has_values
        group = _groups_in(model)[0]
        super().__init__(
            (),
            replicas=self.mesh.size() // self.place.total,
            device=group.device,
            ignored_params={it for it in model.parameters() if not isinstance(it, DTensor)},
            offload_policy=group.offload_policy,
            shard_placement_fn=lambda parameter: parameter.placements[-1],
        )


def adopt(model: nn.Module, has_values: bool) -> FSDP:
    earlier = vars(model).get(STRATEGY_ATTRIBUTE)
    return earlier.model.sharded.options if earlier else AdoptedFSDP(model, has_values)


def is_adopted(model: nn.Module) -> bool:
    """Whether an earlier loop has taken its shards over."""
    return STRATEGY_ATTRIBUTE in vars(model)


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, a root unit shows its gathered weights."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def obstacle(model: nn.Module, world_size: int) -> str:
    """Why the model cannot be sharded anew at another size, if it cannot."""
    groups = _groups_in(model)
    managed = {id(it.sharded_param) for group in groups for it in group.fsdp_params}
    if not managed:
        return "no part of the model is under fully_shard"
    meshes = set()
    for name, parameter in model.named_parameters():
        if id(parameter) not in managed:
            if parameter.requires_grad or isinstance(parameter, DTensor):
                return f"`{name}` is outside fully_shard"
            continue
        assert isinstance(parameter, DTensor)
        *outer, last = parameter.placements
        is_plain = len(outer) <= 1 and all(it.is_replicate() for it in outer)
        if not is_plain or type(last) is not Shard or parameter.device_mesh.size() != world_size:
            return "it uses tensor, pipeline or expert parallelism"
        meshes.add(parameter.device_mesh.shape)
    if len(meshes) > 1 or len({type(group.offload_policy) for group in groups}) > 1:
        return "parts of the model have different meshes or offload policies"
    if any(map(fsdp_private.reduces_in_own_way, groups)):
        return "it has changed how FSDP reduces gradients"
    return obstacle_in(model, [it for it in model.named_parameters() if id(it[1]) in managed])


def obstacle_in(model: nn.Module, parameters: Iterable[tuple[str, nn.Parameter]]) -> str:
    """The same for some of its parameters, which need not be sharded yet."""
    try:
        saved = set(map(id, model.state_dict(keep_vars=True).values()))
    except TypeError:
        return "the model's state_dict takes no keep_vars"
    for name, parameter in parameters:
        if (kind := type(fsdp_private.local(parameter))) not in (torch.Tensor, nn.Parameter):
            return f"`{name}` is a {kind.__name__}, which cannot be split anew"
        if fsdp_private.has_hooks(parameter):
            return f"`{name}` has a gradient hook"
        if id(parameter) not in saved:
            return f"`{name}` is left out of the model's state_dict"
    return ""


def _groups_in(model: nn.Module) -> list[Any]:
    return [group for it in _first_modules(model) for group in fsdp_private.groups_of(it)]


def _first_modules(model: nn.Module) -> list[nn.Module]:
    """Of each unit, in an order in which `fully_shard` can be called: inner ones first."""
    firsts = [
        it
        for it in reversed(list(model.modules()))
        if isinstance(it, FSDPModule) and fsdp_private.modules_of(it)[0] is it
    ]
    # The tree's order alone is wrong for a shared module, and for a unit of several modules.
    return sorted(
        firsts, key=lambda it: len([*nn.ModuleList(fsdp_private.modules_of(it)).modules()])
    )
