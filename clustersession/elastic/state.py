"""Everything that a rank must hold to go on training."""

import io
import itertools
import pickle
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from clustersession.elastic import nccl
from clustersession.model.errors import BadInput


@dataclass
class Position:
    call: int = 0  # how many times the script has called batches() or steps()
    start: int = 0  # the step at which that call began
    step: int = 0  # the next one, and so the number of updates so far
    evaluated: int = 0  # the step count for which `every` functions have run
    edits: int = 0  # the last live edit
    unsure: bool = False  # code that may change the state has begun, and may differ between ranks
    stopped: bool = False


@dataclass
class PackedState:
    """The state, with its tensors taken out so that they can travel as tensors."""

    skeleton: bytes
    tensors: list[torch.Tensor]

    def unpack(self) -> dict[str, Any]:
        unpickler = _TensorUnpickler(io.BytesIO(self.skeleton))
        unpickler.tensors = self.tensors
        content: dict[str, Any] = unpickler.load()
        return content


class TrainingState:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: Any,
        scaler: Any,
        extra: MutableMapping[str, Any],
    ) -> None:
        self.model, self.optimizer, self.scheduler, self.scaler = (
            model,
            optimizer,
            scheduler,
            scaler,
        )
        self.extra = extra
        self.position = Position()
        self.held = False  # only after a whole update or a whole transfer

    @property
    def optimizers(self) -> list[Optimizer]:
        others = (value for value in self.extra.values() if isinstance(value, Optimizer))
        return [self.optimizer, *others]

    def outline(self) -> dict[str, str]:
        """What must be equal for two states to be of the same training."""
        outline = {
            f"`{name}`": f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
            for name, value in self.model.state_dict().items()
            if isinstance(value, torch.Tensor)
        }
        groups = [len(group["params"]) for group in self.optimizer.param_groups]
        outline["the optimizer"] = f"{type(self.optimizer).__name__} over {groups} tensors"
        for name in ("scheduler", "scaler"):
            if getattr(self, name) is not None:
                outline[f"the {name}"] = type(getattr(self, name)).__name__
        return outline

    def snapshot(self) -> PackedState:
        """A copy on the host, which later updates leave alone."""
        packed = self.pack()
        return PackedState(packed.skeleton, [t.to("cpu", copy=True) for t in packed.tensors])

    def pack(self) -> PackedState:
        """The live tensors, where they are. It is good only until the next update."""
        content = {name: part.state_dict() for name, part in self._parts().items()}
        content["state"] = {
            k: v.state_dict() if _is_stateful(v) else v for k, v in self.extra.items()
        }
        content["trainable"] = [parameter.requires_grad for parameter in self.model.parameters()]
        content["position"] = vars(self.position)
        try:
            if nccl.serves(self._device):
                # The model and the optimizer place their own tensors. Nothing places these.
                extra = _pack(content["state"]).tensors
                content["state_on_gpu"] = [nccl.serves(tensor.device) for tensor in extra]
            packed = _pack(content)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise BadInput(f"The loop's state cannot be sent or saved: {error}.") from None
        return PackedState(packed.skeleton, [tensor.detach() for tensor in packed.tensors])

    def restore(self, content: dict[str, Any]) -> None:
        self.held = False
        for name, part in self._parts().items():
            _load(part, content[name])
        for parameter, flag in zip(
            self.model.parameters(), content.get("trainable", ()), strict=False
        ):
            parameter.requires_grad_(flag)
        for key, value in self._placed_extra(content).items():
            self.extra[key] = _restored(self.extra.get(key), value)
        self.position, self.held = Position(**content["position"]), True

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    def _placed_extra(self, content: dict[str, Any]) -> dict[str, Any]:
        """The script's own state, with what was on a GPU moved to this rank's."""
        on_gpu = content.get("state_on_gpu", ())
        if not any(on_gpu):
            extra: dict[str, Any] = content["state"]
            return extra
        packed = _pack(content["state"])
        tensors = [
            tensor.to(self._device) if was_on_gpu else tensor
            for tensor, was_on_gpu in zip(packed.tensors, on_gpu, strict=True)
        ]
        return PackedState(packed.skeleton, tensors).unpack()

    def _parts(self) -> dict[str, Any]:
        names = ("model", "optimizer", "scheduler", "scaler")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def first_difference(theirs: dict[str, str], ours: dict[str, str]) -> str | None:
    for name in (*theirs, *ours):
        there, here = theirs.get(name, "missing"), ours.get(name, "missing")
        if there != here:
            return f"{name} is {there} there and {here} here"
    return None


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _load(part: Any, state: Any) -> None:
    """An optimizer would replace its groups, of which the script may hold one to set its rate."""
    groups = part.param_groups if isinstance(part, Optimizer) else None
    part.load_state_dict(state)
    if groups is not None and groups is not part.param_groups:
        for held, loaded in zip(groups, part.param_groups, strict=True):
            held.update(loaded)
        part.param_groups = groups


def _restored(current: Any, value: Any) -> Any:
    """In place wherever that can be, since the script has its own references."""
    if _is_stateful(current):
        _load(current, value)
        return current
    match current, value:
        case torch.Tensor(), torch.Tensor():
            if current.is_cpu and not value.is_cpu:  # it has moved to the GPU since the start
                return value
            if (current.shape, current.dtype) != (value.shape, value.dtype):
                return value.to(current.device)
            current.detach().copy_(value)
        case dict(), dict():
            for key in current.keys() - value.keys():
                del current[key]
            for key, item in value.items():
                current[key] = _restored(current.get(key), item)
        case list(), list():
            padded = itertools.chain(current, itertools.repeat(None))
            current[:] = [_restored(old, new) for old, new in zip(padded, value, strict=False)]
        case set(), set():
            current.intersection_update(value)
            current.update(value)
        case _:
            return value
    return current


class _TensorUnpickler(pickle.Unpickler):
    tensors: list[torch.Tensor]

    def persistent_load(self, pid: int) -> torch.Tensor:
        return self.tensors[pid]


def _pack(content: object) -> PackedState:
    tensors: list[torch.Tensor] = []

    class TensorPickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
                return None
            tensors.append(value)
            return len(tensors) - 1

    skeleton = io.BytesIO()
    TensorPickler(skeleton).dump(content)
    return PackedState(skeleton.getvalue(), tensors)
