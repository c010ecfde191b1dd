"""This rank's copy of the model: its DDP wrapper, the weight of its gradients, and rollback."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from clustersession.elastic import checked_collectives, nccl, torch_private
from clustersession.elastic.averaging import Averager, broadcast_buffers
from clustersession.elastic.stopwatch import Stopwatch
from clustersession.model.errors import BadInput

_RETIRED = "Outside its loop's cell, loop.model does not average gradients over the ranks."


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
        self._unbound = set(vars(self)) | {"_unbound", "bound", "synchronising", "retired"}
        self.bound = self.synchronising = self.retired = False
        self.require_backward_grad_sync = True

    @property
    def _uses_nccl(self) -> bool:
        return nccl.serves(torch.device(self.device_type))

    def bind(self) -> None:
        own = {name: vars(self)[name] for name in self._unbound}  # hooks and mode among them
        # Our own transfer has already made the ranks equal.
        DistributedDataParallel.__init__(self, self.module, init_sync=False, **self._options)
        vars(self).update(own)
        self.bound = True
        if self._hook:
            super().register_comm_hook(*self._hook)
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
        if torch.is_grad_enabled():
            self.synchronising = self.require_backward_grad_sync
        return super().forward(*inputs, **keywords)  # type: ignore[no-untyped-call]

    def _pre_forward(self, *inputs: Any, **keywords: Any) -> Any:
        with self.stopwatch.waiting():  # for rank 0's buffers
            return super()._pre_forward(*inputs, **keywords)  # type: ignore[no-untyped-call]

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        self._hook = (state, hook)
        if self.bound:  # a reducer takes only one hook
            self.unbind()
            self.bind()

    def _distributed_broadcast_coalesced(
        self, tensors: list[torch.Tensor], buffer_size: int, authoritative_rank: int = 0
    ) -> None:
        if self._uses_nccl and not checked_collectives.is_active():
            # Inside a step, which restores the buffers if it fails.
            dist._broadcast_coalesced(self.process_group, tensors, buffer_size, authoritative_rank)
        else:
            broadcast_buffers(tensors, authoritative_rank)


class Replica:
    def __init__(self, module: nn.Module, options: dict[str, Any]) -> None:
        self.module, self.ddp = module, ElasticDDP(module, options)
        self.stopwatch = self.ddp.stopwatch
        self._scale = 1.0
        self._hooks: list[RemovableHandle] = []
        self._buffers: list[tuple[nn.Module, str, torch.Tensor, torch.Tensor]] = []
        self._scan_module()

    def bind(self) -> None:
        self.unbind()
        self._scan_module()
        self.ddp.bind()

    def follow_freezing(self) -> None:
        """DDP reduces only the parameters that were trainable when it was built."""
        if self._trainable != [parameter.requires_grad for parameter in self.parameters]:
            self.bind()

    def unbind(self) -> None:
        self.scale_gradients(1.0)
        self.ddp.unbind()

    def begin_step(self) -> None:
        self.ddp.synchronising = False
        self._buffers = [
            (owner, name, buffer, buffer.detach().clone())
            for owner in self._buffered
            for name, buffer in owner.named_buffers(recurse=False)
        ]

    def roll_back(self) -> None:
        with torch.no_grad():
            for owner, name, buffer, before in self._buffers:
                setattr(owner, name, buffer.copy_(before))
        self.clear_gradients()

    def scale_gradients(self, scale: float) -> None:
        """Weigh all that backward passes add from now on. Equal shares need no hooks at all."""
        self._scale = scale
        if scale == 1:
            while self._hooks:
                self._hooks.pop().remove()
        elif not self._hooks:
            self._hooks = [
                p.register_hook(self._scaled) for p in self.parameters if p.requires_grad
            ]

    def gradients(self) -> list[torch.Tensor]:
        return [p.grad for p in self.parameters if p.grad is not None]

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def check_gradients(self) -> bool:
        """Whether there are gradients. Raises unless DDP has reduced all of them."""
        if not any(parameter.grad is not None for parameter in self.parameters):
            return False
        if not self.ddp.synchronising:
            raise BadInput(
                "These gradients are this rank's alone. Compute the loss through loop.model(...), "
                "not the bare model, and run step.microbatches() to its end."
            )
        torch_private.check_reduction_finished(self.ddp)
        return True

    def _scan_module(self) -> None:
        self.parameters = list(self.module.parameters())
        self._trainable = [parameter.requires_grad for parameter in self.parameters]
        self.device = self.parameters[0].device
        self._buffered = [m for m in self.module.modules() if any(True for _ in m.buffers(False))]

    def _scaled(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        # The mean over an empty share is NaN, and zero times that is too.
        return gradient * self._scale if self._scale else torch.zeros_like(gradient)


def have_drifted(parameters: Sequence[torch.Tensor], tolerance: float = 1e-4) -> bool:
    """Whether the ranks' weights differ by more than rounding. All ranks must call it."""
    with torch.no_grad():
        sums = [
            (p.sum(dtype=torch.float64), p.abs().sum(dtype=torch.float64))
            for p in parameters
            if p.is_floating_point()
        ]
    own = torch.tensor(
        [[float(signed), float(size)] for signed, size in sums], device="cpu", dtype=torch.float64
    )
    extremes = torch.stack([own, -own])
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    return bool((extremes.sum(0) > tolerance * extremes[0, :, 1:]).any())
