"""Every use that the loop makes of the private interfaces of FSDP2 and DTensor."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, debug
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils._pytree import tree_leaves, tree_map_only

_SUCCESSOR = "_clustersession_successor"


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `to_local`, it records nothing for autograd."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def distributed(
    part: torch.Tensor, mesh: DeviceMesh, shape: tuple[int, ...], dim: int | None
) -> DTensor:
    """Unlike `from_local`, it leaves a part that is offloaded to the host where it is."""
    placements = (*[Replicate()] * (mesh.ndim - 1), Replicate() if dim is None else Shard(dim))
    strides = torch.empty(shape, device="meta").stride()
    spec = DTensorSpec(mesh, placements, TensorMeta(torch.Size(shape), strides, part.dtype))
    return DTensor(part, spec, requires_grad=False)


def distributed_like(weight: DTensor, part: torch.Tensor) -> DTensor:
    dim = getattr(weight.placements[-1], "dim", None)
    return distributed(part, weight.device_mesh, tuple(weight.shape), dim)


def has_post_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_post_hooks)


def repoint(tensor: DTensor, to: DTensor) -> None:
    """Give a DTensor another's part and mesh, so that the script's references stay good."""
    tensor._local_tensor, tensor._spec = to._local_tensor, to._spec


def free(tensor: DTensor) -> None:
    tensor._local_tensor = tensor._local_tensor.new_empty(0)


class _ReplacedParameter(nn.Parameter):
    """Stands for the DTensor that has taken its place, wherever the script has kept it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = with_successors((args, kwargs or {}))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(successor(self), name)


def replace_parameter(old: nn.Parameter, new: torch.Tensor) -> None:
    """A plain parameter cannot turn into a DTensor. Left alone, it would go stale unnoticed."""
    vars(new).update(vars(old))
    old.grad, old.data = None, old.new_empty(0)
    vars(old)[_SUCCESSOR], old.__class__ = new, _ReplacedParameter


def successor(tensor: torch.Tensor) -> torch.Tensor:
    return vars(tensor)[_SUCCESSOR] if type(tensor) is _ReplacedParameter else tensor


def with_successors(arguments: Any) -> Any:
    return tree_map_only(_ReplacedParameter, successor, arguments)


def has_hooks(parameter: nn.Parameter) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def set_parameter(module: nn.Module, name: str, parameter: Any) -> None:
    module._parameters[name] = parameter
    if isinstance(module, nn.RNNBase):  # it keeps a list of its own
        setattr(module, name, parameter)


def watch_writes(tensor: torch.Tensor) -> Callable[[], bool]:
    """Says later whether anything has written into the tensor since now."""
    before = tensor._version
    return lambda: tensor._version != before


def tensors_in(arguments: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def map_dtensors(change: Callable[[DTensor], Any], arguments: Any) -> Any:
    return tree_map_only(DTensor, change, arguments)


def groups_of(unit: Any) -> list[Any]:
    """The parameter groups of a module that `fully_shard` was applied to."""
    state = unit._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def modules_of(unit: Any) -> tuple[nn.Module, ...]:
    """Those that `fully_shard` got together with this one."""
    return tuple(unit._get_fsdp_state()._modules)


def options_of(unit: Any) -> dict[str, Any]:
    """What `fully_shard` was given. A number for `reshard_after_forward` comes back as True."""
    state = unit._get_fsdp_state()
    options = {"mp_policy": state._mp_policy}
    for group in groups_of(unit):
        options["offload_policy"] = group.offload_policy
        if not state._auto_reshard_after_forward:
            options["reshard_after_forward"] = group.post_forward_mesh_info is not None
    return options


def reduces_in_own_way(group: Any) -> bool:
    return bool(getattr(group, "gradient_divide_factor", None) or group._all_reduce_hook)


def all_gather_input(unit: nn.Module) -> torch.Tensor:
    """What this rank would send if it gathered the unit, whether or not it has it whole now."""
    [group] = groups_of(unit)
    parts = []
    for parameter in group.fsdp_params:
        parameter.init_dtype_attrs(group.mp_policy)
        dtype = parameter.param_dtype or parameter.orig_dtype
        parts.append(parameter._sharded_param_data.detach().to(group.device, dtype))
    if len({part.dtype for part in parts}) > 1:
        parts = [part.view(torch.uint8) for part in parts]
    return torch.cat(parts)


def adopt_parameters(unit: nn.Module) -> None:
    """Have FSDP use the DTensors that are on the modules now, in place of its own."""
    for group in groups_of(unit):
        for parameter in group.fsdp_params:
            parameter.reset_sharded_param()


def leave_replicas_to_hook(unit: nn.Module) -> None:
    """FSDP's own all-reduce between replicas could not be given up when a peer is lost."""
    for group in groups_of(unit):
        if hasattr(group.mesh_info, "replicate_process_group"):
            group.mesh_info.replicate_process_group = None


def gather_outside_inference_mode(unit: nn.Module) -> None:
    """The first forward pass makes the tensors that all later ones gather into."""
    for group in groups_of(unit):

        def wait(original: Callable[[], None] = group.wait_for_unshard) -> None:
            if not torch.is_inference_mode_enabled():
                return original()
            with torch.inference_mode(False), torch.no_grad():
                return original()

        group.wait_for_unshard = wait


def before_reducing(unit: nn.Module, call: Callable[[bool, list[torch.Tensor]], None]) -> None:
    """`call` gets whether the unit will reduce, and the parameters that have a gradient here.

    If the unit has run, the others get zeros, so that every rank reduces the same parameters.
    """
    for group in groups_of(unit):

        def post_backward(*_: Any, group: Any = group, original: Any = group.post_backward) -> None:
            used, has_run = [], group._training_state.name == "PRE_BACKWARD"
            for parameter in group.fsdp_params:
                whole = getattr(parameter, "_unsharded_param", None)
                if whole is not None and whole.grad is not None:
                    used.append(parameter.sharded_param)
                elif whole is not None and has_run and parameter.sharded_param.requires_grad:
                    whole.grad = torch.zeros(whole.shape, dtype=whole.dtype, device=whole.device)
            call(group.reduce_grads, used)
            original()

        group.post_backward = post_backward


def always_reduce(unit: nn.Module) -> None:
    """Overrule `set_requires_gradient_sync(False)`. The sum of the passes is the same."""
    for group in groups_of(unit):

        def post_backward(*_: Any, group: Any = group, original: Any = group.post_backward) -> None:
            group.reduce_grads = group.all_reduce_grads = True
            original()

        group.post_backward = post_backward


def strip(unit: Any) -> None:
    """Undo `fully_shard`, in whatever state a failed step has left it. Parameters stay."""
    state, modules = unit._get_fsdp_state(), modules_of(unit)
    handles = [state._pre_forward_hook_handle, state._post_forward_hook_handle]
    for group in groups_of(unit):
        handles += group._module_to_pre_save_state_dict_hook_handle.values()
        handles += group._module_to_pre_load_state_dict_hook_handle.values()
        handles += [parameter._post_load_hook_handle for parameter in group.fsdp_params]
        # These refer to each other, and would hold their memory and sockets until a collection.
        _clear([*group.fsdp_params, group.mesh_info, group.comm_ctx, group])
    for handle in handles:
        handle.remove()
    _clear([state])
    for module in modules:
        del _module_state_mapping[module], vars(module)[STATE_KEY], vars(module)[REGISTRY_KEY]
        module.__class__ = type(module).__bases__[1]


def forget_mesh(mesh: DeviceMesh) -> None:
    """Meshes of one shape compare equal, so DTensor's caches would hand out this dead one."""
    getattr(mesh, "_pg_registry", {}).clear()
    # The next attempt's groups get the same names, and a DTensor left behind must not use them.
    mesh._dim_group_names = ["that of an attempt which has ended"] * mesh.ndim  # type: ignore[list-item]
    mesh._thread_id = id(mesh)  # so that it equals no other, since a later use refills the caches
    debug._clear_sharding_prop_cache()


def _clear(objects: Iterable[object]) -> None:
    for each in objects:
        vars(each).clear()
