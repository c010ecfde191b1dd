"""Has torch's elementwise optimizers update each rank's parts as plain tensors.

The result is the same. But DTensor works out each operation's sharding anew for every mesh, which
would add seconds to the first update after each regroup.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import optim
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from clustersession.elastic.sharding import fsdp_private

_ELEMENTWISE = (
    *(optim.Adam, optim.AdamW, optim.SGD, optim.RMSprop, optim.Adagrad),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.Adadelta),
)


class LocalUpdates:
    """Make it just before an update, so that its hook comes after the script's own."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._before: tuple[list[list[Any]], Any] | None = None
        self._hooks: list[RemovableHandle] = []
        if type(optimizer) in _ELEMENTWISE and not fsdp_private.has_post_step_hooks(optimizer):
            self._hooks.append(optimizer.register_step_pre_hook(self._to_parts))
            self._hooks.append(optimizer.register_step_post_hook(self._to_dtensors))

    def remove(self) -> None:
        self._to_dtensors()  # in case the update has raised
        while self._hooks:
            self._hooks.pop().remove()

    def _to_parts(self, optimizer: optim.Optimizer, args: Any, keywords: Any) -> tuple[Any, Any]:
        """These optimizers begin by calling a closure, which expects DTensors."""
        closure = args[1] if len(args) > 1 else keywords.get("closure")
        with torch.enable_grad():
            loss = closure() if closure else None
        groups, state = optimizer.param_groups, optimizer.state
        self._before, optimizer.state = ([it["params"] for it in groups], state), defaultdict(dict)
        for group in groups:
            weights, group["params"] = group["params"], []
            for weight in weights:
                part = fsdp_private.local(weight).detach()
                part.grad = None if weight.grad is None else fsdp_private.local(weight.grad)
                group["params"].append(part)
                if weight in state:
                    optimizer.state[part] = {k: _local(it) for k, it in state[weight].items()}
        return args[:1], {"closure": lambda: loss} if closure else {}

    def _to_dtensors(self, *_: object) -> None:
        if self._before is None:
            return
        optimizer, (lists, state), self._before = self._optimizer, self._before, None
        for group, weights in zip(optimizer.param_groups, lists, strict=True):
            for weight, part in zip(weights, group["params"], strict=True):
                for key, value in optimizer.state.get(part, {}).items():
                    if _local(state[weight].get(key)) is not value or value is None:
                        state[weight][key] = _like(weight, part, value)
            group["params"] = weights
        optimizer.state = state


def _local(value: Any) -> Any:
    return fsdp_private.local(value) if isinstance(value, DTensor) else value


def _like(weight: Any, part: torch.Tensor, value: Any) -> Any:
    is_moment = isinstance(value, torch.Tensor) and value.shape == part.shape
    return (
        fsdp_private.distributed_like(weight, value)
        if is_moment and isinstance(weight, DTensor)
        else value
    )
