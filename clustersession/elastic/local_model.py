"""This rank's model in a step: the weight of its gradients, its buffers, and rollback."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import torch
from torch import nn

from clustersession.elastic.buffers import StepBuffers
from clustersession.elastic.group import Group
from clustersession.elastic.stopwatch import Stopwatch
from clustersession.elastic.supervision import supervisor
from clustersession.elastic.sync_batch_norm import PassWeight, SyncedLayers

_NOT_SYNCED = (
    "With microbatch_size, SyncBatchNorm normalises each microbatch by itself, so that the result "
    "is the same at any size. For statistics of the whole batch, leave microbatch_size out."
)


class LocalModel(ABC):
    """It is a whole replica, or a shard."""

    wrapper: nn.Module  # what the script calls
    can_undo_updates = False  # whether an update that a lost peer has cut short can be redone

    def __init__(
        self,
        module: nn.Module,
        stopwatch: Stopwatch,
        ignored: Collection[str],
        shares_buffers: bool,
    ) -> None:
        self.module, self.stopwatch, self.ignored = module, stopwatch, ignored
        self.weight, self._is_logical, self._shares_buffers = PassWeight(), False, shares_buffers
        self._scan_module()

    @abstractmethod
    def describe(self) -> dict[str, object]:
        """What decides the collectives, and so must be the same on all ranks."""

    @abstractmethod
    def bind(self) -> None:
        """Attach the model to the present process group, without communicating."""

    @abstractmethod
    def unbind(self) -> None: ...

    @abstractmethod
    def check_gradients(self) -> bool:
        """Whether there are gradients. Raises unless all of them have been reduced."""

    @abstractmethod
    def confirm_gradients(self, group: Group, has_gradients: bool) -> None:
        """Raise unless the gradients are whole on every rank."""

    @abstractmethod
    def clip_gradients(self, group: Group, most: float) -> torch.Tensor:
        """Returns their norm before."""

    @abstractmethod
    def serve_other_ranks(self) -> None:
        """Returns once no other rank needs this one for a forward pass outside a step."""

    def follow_freezing(self) -> None:
        """Only the parameters that were trainable at the last `bind` are reduced."""
        if self._trainable != [parameter.requires_grad for parameter in self.parameters]:
            self.bind()

    @property
    def needs_equal_passes(self) -> bool:
        """Whether a forward or backward pass communicates, so that all ranks must run as many."""
        return bool(self._synced.layers) and not self._is_logical

    def begin_step(self, is_logical: bool) -> None:
        """`is_logical` says whether the step has logical microbatches."""
        self._is_logical = is_logical
        self._buffers.begin_step()
        self._synced.enter(None if is_logical else self.weight)
        if is_logical and self._synced.layers:
            supervisor().warn(_NOT_SYNCED)

    def begin_round(self) -> None:
        """Before a step goes through its logical microbatches again."""
        self._buffers.begin_round()

    def reduce_after_pass(self, reduces: bool) -> None:  # noqa: B027
        """Whether the next backward pass ends with DDP's all-reduce. FSDP reduces after each."""

    def begin_pass(self, is_first: bool, is_last: bool) -> None:
        self.reduce_after_pass(is_last)
        if self._is_logical and not is_first:
            self._buffers.next_microbatch()

    def begin_padding(self) -> None:
        self._buffers.begin_padding()

    def agree_on_buffers(self, group: Group, microbatches: int) -> None:
        if self._is_logical:
            self._buffers.merge(group, microbatches)
        elif self._shares_buffers:
            self._buffers.take_rank_zeros(group)

    def end_update(self) -> None:
        self.clear_gradients()

    def end_step(self) -> None:
        self._synced.leave()

    def roll_back(self) -> None:
        self._buffers.roll_back()
        self.clear_gradients()

    def scale_gradients(self, scale: float) -> None:
        """Weigh all that backward passes add from now on."""
        self.weight.scale = scale

    def gradients(self) -> list[torch.Tensor]:
        return [p.grad for p in self.parameters if p.grad is not None]

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _scan_module(self) -> None:
        self.parameters = list(self.module.parameters())
        self._trainable = [parameter.requires_grad for parameter in self.parameters]
        self.device = self.parameters[0].device
        self._buffers = StepBuffers(self.module, self.ignored)
        self._synced = SyncedLayers(self.module)
