"""Applies `fully_shard` to a model for one attempt, and takes it off again for the next."""

import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils.hooks import RemovableHandle

from clustersession.elastic import torch_private
from clustersession.elastic.sharding import fsdp_private
from clustersession.elastic.sharding.adoption import AdoptedFSDP, FSDPUnit
from clustersession.elastic.sharding.collectives import FSDPCollectives, MeshGroups
from clustersession.elastic.sharding.options import FSDP
from clustersession.elastic.sharding.shards import WHOLE, Place
from clustersession.model.errors import BadInput


class ShardedModule:
    """From the first attempt on, each parameter is one DTensor, whose part and mesh change."""

    def __init__(self, model: nn.Module, options: FSDP, earlier: "ShardedModule | None") -> None:
        """`earlier` is that of another loop which has had the same model."""
        self.model, self.options = model, options
        adopted = options if isinstance(options, AdoptedFSDP) else None
        if earlier and not adopted:
            earlier.strip()
        root: nn.Module = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
        ignored = set(options.options.get("ignored_params") or ())
        if not adopted:
            _check_parameters(
                model, ignored, set(earlier.parameters.values()) if earlier else set()
            )
        self.parameters: dict[str, Any] = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter not in ignored
        }
        self._ignored = ignored
        names = {parameter: name for name, parameter in self.parameters.items()}
        self._slots = [
            (module, key, names[parameter])
            for module in model.modules()
            for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if parameter in names
        ]
        self._dims = {name: _chosen_dim(it, options) for name, it in self.parameters.items()}
        self.units = adopted.units if adopted else _units_of(root, options)
        self.device: torch.device = (
            earlier.device if earlier else _device_for(self.parameters, options)
        )
        is_offloaded = isinstance(options.options.get("offload_policy"), CPUOffloadPolicy)
        self.shard_device = torch.device("cpu") if is_offloaded else self.device
        self._sharded: list[Any] = []  # the first module of each unit that is under FSDP now
        self._hooks: list[RemovableHandle] = []
        self.from_meta: list[tuple[str, str]] = earlier.from_meta if earlier else []
        self.place: Place = earlier.place if earlier else WHOLE
        self.activation_bytes = self._bytes_before_step = 0  # on a GPU
        self._scripts_mesh: DeviceMesh | None = None
        # The framework's own FSDP stays until the first attempt, which a late rank may never reach.
        if adopted and earlier:
            self._sharded, self._hooks = earlier._sharded, earlier._hooks
            self._scripts_mesh, self._dims = earlier._scripts_mesh, earlier._dims
        elif adopted:
            self._sharded = [unit.modules[0] for unit in self.units]
            self._scripts_mesh, self.place = adopted.mesh, adopted.place

    @property
    def is_split(self) -> bool:
        """Whether its parameters have become DTensors."""
        return isinstance(next(iter(self.parameters.values())), DTensor)

    @property
    def is_under_fsdp(self) -> bool:
        return bool(self._sharded)

    def dim_of(self, name: str, shards: int) -> int:
        """Torch splits another dimension than the first only into equal parts."""
        dim = self._dims[name]
        return dim if self.parameters[name].shape[dim] % shards == 0 else 0

    def gathered_bytes(self) -> int:
        """At most: the rest of the model and two blocks, and their gradients or FSDP's buffers."""
        seen: set[int] = set()
        sizes = []
        for unit in self.units:
            own = [it for it in nn.ModuleList(unit.modules).parameters() if id(it) not in seen]
            seen.update(map(id, own))
            sizes.append(sum(it.numel() * it.element_size() for it in own))
        stays = all(it.options.get("reshard_after_forward") is False for it in self.units[:-1])
        return (sum(sizes) if stays else sizes[-1] + max(sizes[:-1], default=0)) + 3 * max(sizes)

    def take(self, tensors: Mapping[str, DTensor], place: Place) -> None:
        """Make these the parameters."""
        self.place = place
        for name, old in self.parameters.items():
            if isinstance(old, DTensor):
                fsdp_private.repoint(old, tensors[name])
            else:
                self.parameters[name] = nn.Parameter(tensors[name], old.requires_grad)
                fsdp_private.replace_parameter(old, self.parameters[name])
        self._put(self.parameters)

    def materialize_buffers(self) -> dict[str, torch.Tensor]:
        """Give memory to those on the meta device, and to such attributes, and return them."""
        made: dict[torch.Tensor, torch.Tensor] = {}
        named = {}
        for path, module in self.model.named_modules():
            for holder in (torch_private.buffers_of(module), vars(module)):
                for name, value in holder.items():
                    if type(value) is torch.Tensor and value.is_meta:
                        fresh = made.setdefault(value, torch.empty_like(value, device=self.device))
                        holder[name] = named[f"{path}.{name}".removeprefix(".")] = fresh
                        if holder is vars(module):
                            self.from_meta.append((path, name))
        for tensor in (*self.model.buffers(), *self._ignored):
            tensor.data = tensor.to(self.device)
        return named

    def shard(self, groups: MeshGroups, collectives: FSDPCollectives) -> None:
        """FSDP gets stand-ins on the meta device, and then the parameters, which are split."""
        stand_ins = {
            name: nn.Parameter(
                torch.empty(it.shape, dtype=it.dtype, device="meta"), it.requires_grad
            )
            for name, it in self.parameters.items()
        }
        options: dict[str, Any] = {"mesh": groups.mesh, "ignored_params": self._ignored}
        if self.options.options.get("shard_placement_fn"):
            shards = groups.topology.shards
            dims = {it: Shard(self.dim_of(name, shards)) for name, it in stand_ins.items()}
            options["shard_placement_fn"] = dims.get
        self._put(stand_ins)
        try:
            for (first, *others), own_options in self.units:
                fully_shard([first, *others] if others else first, **{**own_options, **options})
                self._sharded.append(first)
        finally:
            self._put(self.parameters)
        for number, unit in enumerate(self._sharded):
            fsdp_private.adopt_parameters(unit)
            collectives.install(unit, number)
            if isinstance(self.options, AdoptedFSDP):  # its script was not written for the loop
                fsdp_private.always_reduce(unit)
        self._hooks = [self._sharded[-1].register_forward_hook(self._after_forward)]
        trainable = [it for it in self.parameters.values() if it.requires_grad]
        self._hooks += [parameter.register_hook(_refuse_gradient) for parameter in trainable]

    def strip(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        while self._sharded:
            fsdp_private.strip(self._sharded.pop())
        if self._scripts_mesh:
            fsdp_private.forget_mesh(self._scripts_mesh)
            self._scripts_mesh = None
        self._put(self.parameters)

    def reshard(self) -> None:
        """A forward pass with no backward pass leaves gathered weights, which updates miss."""
        for unit in self._sharded:
            unit.reshard()

    def begin_step(self) -> None:
        if self.device.type == "cuda":
            self._bytes_before_step = torch.cuda.memory_allocated(self.device)

    def _after_forward(self, *_: object) -> None:
        if not torch.is_grad_enabled():
            self.reshard()
        elif self._bytes_before_step:  # only in a step's first pass, which has no gradients yet
            self.activation_bytes = (
                torch.cuda.memory_allocated(self.device) - self._bytes_before_step
            )
            self._bytes_before_step = 0

    def _put(self, parameters: Mapping[str, Any]) -> None:
        for module, key, name in self._slots:
            fsdp_private.set_parameter(module, key, parameters[name])


def _refuse_gradient(_: torch.Tensor) -> None:
    """FSDP sets a shard's gradient by itself, so autograd gets here only by another way."""
    raise BadInput(
        "The loss uses a sharded weight outside the forward pass of its block, where its gradient "
        "would depend on the number of ranks. Move that term into the block's forward, or use the "
        "optimizer's weight_decay. A Trainer can run as it is with elastic=False."
    )


def _units_of(root: nn.Module, options: FSDP) -> list[FSDPUnit]:
    return [FSDPUnit((it,), options.options) for it in (*_blocks_of(root, options.blocks), root)]


def _blocks_of(root: nn.Module, classes: tuple[type[nn.Module], ...]) -> list[nn.Module]:
    """Inner ones first. One that shares a weight with the outside belongs to the unit around it."""
    for each in classes:
        if not any(isinstance(module, each) for module in root.modules()):
            raise BadInput(f"blocks names {each.__name__}, but the model has no such module.")
    paths = defaultdict(list)
    users = defaultdict(list)
    for path, module in root.named_modules(remove_duplicate=False):
        paths[module].append(f"{path}.")
        for parameter in module.parameters(recurse=False):
            users[parameter].append(f"{path}.")
    blocks = [
        module
        for module in paths
        if isinstance(module, classes)
        and module is not root
        and all(
            user.startswith(tuple(paths[module]))
            for it in module.parameters()
            for user in users[it]
        )
    ]
    return blocks[::-1]


def _check_parameters(model: nn.Module, ignored: set[nn.Parameter], ours: set[Any]) -> None:
    saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
    for name, parameter in model.named_parameters():
        if parameter in ours:
            continue
        if ours and parameter not in ignored and isinstance(next(iter(ours)), DTensor):
            problem = "was added after a loop had sharded the model. Add it before the first loop"
        elif isinstance(parameter, DTensor):
            problem = "is a DTensor already. Remove fully_shard: the loop applies it at each size"
        elif parameter in ignored:
            if not parameter.requires_grad and not parameter.is_meta:
                continue
            problem = "is in ignored_params, so it must be frozen, and not on the meta device"
        elif type(parameter) is not nn.Parameter:
            problem = f"is a {type(parameter).__name__}, and only an nn.Parameter can be resharded"
        elif parameter.ndim == 0:
            problem = "has no dimension for FSDP to split. Give it the shape (1,)"
        elif fsdp_private.has_hooks(parameter):
            problem = "has a gradient hook, which FSDP would not call"
        elif id(parameter) not in saved:
            problem = "is left out of the model's state_dict, so it could not be resharded"
        else:
            continue
        raise BadInput(f"The parameter `{name}` {problem}.")


def _chosen_dim(parameter: nn.Parameter, options: FSDP) -> int:
    choose = options.options.get("shard_placement_fn")
    placement = choose(parameter) if choose else None
    if placement is None:
        return 0
    if type(placement) is not Shard:
        raise BadInput(f"shard_placement_fn must return a Shard or None, not {placement!r}.")
    return placement.dim % parameter.ndim


def _device_for(parameters: Mapping[str, torch.Tensor], options: FSDP) -> torch.device:
    device = options.device or next((p.device for p in parameters.values() if not p.is_meta), None)
    if device is None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    return device
