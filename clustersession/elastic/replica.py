"""This rank's whole copy of the model, and its DDP wrapper."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from clustersession.elastic import nccl, torch_private
from clustersession.elastic.averaging import Averager
from clustersession.elastic.group import Group
from clustersession.elastic.local_model import LocalModel
from clustersession.elastic.stopwatch import Stopwatch
from clustersession.model.errors import BadInput

_RETIRED = "Outside its loop's cell, loop.model does not average gradients over the ranks."
_BUFFER_OPTIONS = ("broadcast_buffers", "forward_sync_buffers")


class ElasticDDP(DistributedDataParallel):
    """One object for all attempts, so that the script's references to it stay good.

    Inside, it is built anew for each. Handing a new group to the old reducer gives wrong weights
    and no error, because its buckets have been reordered and a newcomer's have not.
    """

    def __init__(self, module: nn.Module, options: dict[str, Any]) -> None:
        nn.Module.__init__(self)
        self.module = module
        self._options = {"gradient_as_bucket_view": True, **options}
        self._hook: tuple[object, Callable[..., Any]] | None = None
        self.stopwatch = Stopwatch()
        self.skips_when_alone = False  # for a framework's script, which may never have run as DDP
        self._unbound = set(vars(self)) | {"_unbound", "bound", "synchronising", "retired"}
        self.bound = self.synchronising = self.retired = False
        self.require_backward_grad_sync = True

    @property
    def _uses_nccl(self) -> bool:
        return nccl.serves(torch.device(self.device_type))

    @property
    def is_skipped(self) -> bool:
        return self.skips_when_alone and self.process_group.size() == 1

    def describe(self) -> dict[str, object]:
        """What decides the collectives, and so must be the same on all ranks."""
        hook = getattr(self._hook[1], "__name__", "one") if self._hook else None
        plain = {k: v for k, v in self._options.items() if isinstance(v, bool | float | int)}
        plain.pop("output_device", None)
        return {"the communication hook": hook, **{f"DDP's {k}": v for k, v in plain.items()}}

    def bind(self) -> None:
        own = {name: vars(self)[name] for name in self._unbound}  # hooks and mode among them
        # Our own transfer has already made the ranks equal.
        DistributedDataParallel.__init__(self, self.module, init_sync=False, **self._options)
        vars(self).update(own)
        self.bound = True
        if self._hook:
            super().register_comm_hook(_reset(self._hook[0]), self._hook[1])
        # The averager waits at the last bucket, which that option may skip.
        elif not self._uses_nccl and not self._options.get("skip_all_reduce_unused_params"):
            super().register_comm_hook(Averager(self.stopwatch), Averager.average)

    def unbind(self) -> None:
        if self.bound:
            torch_private.detach_reducer(self)
        for name in vars(self).keys() - self._unbound:
            del vars(self)[name]
        self.bound, self.require_backward_grad_sync = False, True

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if not self.bound:
            if self.retired and self.training and torch.is_grad_enabled():
                warnings.warn(_RETIRED, stacklevel=4)
            return self.module(*inputs, **keywords)
        if self.is_skipped:
            return self.module(*inputs, **keywords)
        if torch.is_grad_enabled():
            self.synchronising = self.require_backward_grad_sync
            if self.static_graph and not self._prepare_static_graph():
                return self.module(*inputs, **keywords)
        return super().forward(*inputs, **keywords)  # type: ignore[no-untyped-call]

    def will_sync_module_buffers(self) -> bool:
        """`StepBuffers` does that, at the end of the step."""
        return False

    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """It only refuses a SyncBatchNorm on the CPU, where ours works."""

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        self._hook = (state, hook)
        if self.bound:  # a reducer takes only one hook
            self.unbind()
            self.bind()

    def _prepare_static_graph(self) -> bool:
        """Whether DDP can run this pass. It learns the graph from its first, which it reduces."""
        if torch_private.has_traced_graph(self):
            torch_private.begin_iteration(self)
        elif not self.synchronising:
            self._has_accumulated = True
            return False
        elif vars(self).get("_has_accumulated"):  # the reducer has counted those passes too
            self.unbind()
            self.bind()
        return True


class Replica(LocalModel):
    def __init__(self, module: nn.Module, options: dict[str, Any]) -> None:
        self.wrapper = self.ddp = ElasticDDP(module, options)
        self._hooks: list[RemovableHandle] = []
        shares_buffers = all(options.get(name) is not False for name in _BUFFER_OPTIONS)
        ignored = torch_private.ignored_by_ddp(module)
        super().__init__(module, self.ddp.stopwatch, ignored, shares_buffers)

    def describe(self) -> dict[str, object]:
        return self.ddp.describe()

    def bind(self) -> None:
        self.unbind()
        self._scan_module()
        self.ddp.bind()

    def unbind(self) -> None:
        self.scale_gradients(1.0)
        self.ddp.unbind()

    def begin_step(self, is_logical: bool) -> None:
        self.ddp.synchronising, self.ddp.require_backward_grad_sync = False, True
        super().begin_step(is_logical)

    def reduce_after_pass(self, reduces: bool) -> None:
        self.ddp.require_backward_grad_sync = reduces

    def scale_gradients(self, scale: float) -> None:
        """Equal shares need no hooks at all."""
        super().scale_gradients(scale)
        if scale == 1:
            while self._hooks:
                self._hooks.pop().remove()
        elif not self._hooks:
            self._hooks = [
                p.register_hook(self._scaled) for p in self.parameters if p.requires_grad
            ]

    def check_gradients(self) -> bool:
        if not any(parameter.grad is not None for parameter in self.parameters):
            return False
        if not (self.ddp.synchronising or self.ddp.is_skipped):
            raise BadInput(
                "These gradients are this rank's alone. Compute the loss through loop.model(...), "
                "not the bare model, and run step.microbatches() to its end."
            )
        pairs = zip(self.parameters, self._trainable, strict=True)
        is_thawed = any(not was_trainable and it.grad is not None for it, was_trainable in pairs)
        if is_thawed and dist.get_world_size() > 1:
            raise BadInput(
                "Unfreeze weights before `with step:`, or the ranks cannot average them."
            )
        torch_private.check_reduction_finished(self.ddp)
        return True

    def confirm_gradients(self, group: Group, has_gradients: bool) -> None:
        if has_gradients:
            group.confirm()
        else:
            group.barrier()  # every step has a collective, to keep the ranks in step

    def clip_gradients(self, group: Group, most: float) -> torch.Tensor:
        return torch.nn.utils.clip_grad_norm_(self.parameters, most)

    def serve_other_ranks(self) -> None:
        """A replica's forward pass needs no other rank."""

    def _scaled(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or self.weight.scale == 1:
            return gradient
        # The mean over an empty share is NaN, and zero times that is too.
        return gradient * self.weight.scale if self.weight.scale else torch.zeros_like(gradient)


def _reset(hook_state: object) -> object:
    """A newcomer's hook starts afresh, and the ranks' hooks must make the same collectives."""
    if isinstance(hook_state, PowerSGDState):
        hook_state.iter = 0
        hook_state.rng.seed(0)
        for memory in (hook_state.error_dict, hook_state.p_memory_dict, hook_state.q_memory_dict):
            memory.clear()
    return dist.group.WORLD if isinstance(hook_state, dist.ProcessGroup) else hook_state
