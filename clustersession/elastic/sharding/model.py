"""This rank's part of a sharded model in a step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from clustersession.elastic.group import Group
from clustersession.elastic.local_model import LocalModel
from clustersession.elastic.sharding import fsdp_private
from clustersession.elastic.sharding.collectives import FSDPCollectives, MeshGroups
from clustersession.elastic.sharding.local_updates import LocalUpdates
from clustersession.elastic.sharding.module import ShardedModule
from clustersession.elastic.state import TrainingState
from clustersession.elastic.stopwatch import Stopwatch
from clustersession.elastic.supervision import supervisor
from clustersession.model.errors import BadInput

NOT_SHARDED_HERE = (
    "The model is not sharded over these ranks. Its loop has not begun, or the session's nodes "
    "have changed since it ended."
)
_OTHER_BLOCKS = (
    "The ranks have run different blocks in this step, or in a different order. FSDP needs the "
    "same on every rank, so choose `blocks` that the data and the random draws never skip."
)


class ElasticFSDP(nn.Module):
    """Stands where the DDP wrapper does, so that a script can use either."""

    def __init__(self, sharded: ShardedModule) -> None:
        super().__init__()
        self.module, self._sharded = sharded.model, sharded

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if self._sharded.is_split and not self._sharded.is_under_fsdp:
            raise BadInput(NOT_SHARDED_HERE)
        return self.module(*inputs, **keywords)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Every pass is reduced all the same, since a rank has no room for whole gradients."""
        yield


class ShardedModel(LocalModel):
    can_undo_updates = True

    def __init__(self, sharded: ShardedModule, state: TrainingState) -> None:
        self.sharded, self._state = sharded, state
        self.groups: MeshGroups | None = None
        self._local_updates: list[LocalUpdates] = []
        self.wrapper = ElasticFSDP(sharded)
        self._collectives: FSDPCollectives | None = None
        self._confirmed: tuple[bool, int] = (True, 0)
        super().__init__(sharded.model, Stopwatch(), ignored=(), shares_buffers=True)

    @property
    def needs_equal_passes(self) -> bool:
        return True

    def describe(self) -> dict[str, object]:
        options = self.sharded.options
        units = {module for unit in self.sharded.units for module in unit.modules}
        blocks = [name for name, module in self.module.named_modules() if module in units]
        return {
            "the sharding": f"FSDP with {options.replicas} replicas",
            "what FSDP shards as blocks": blocks,
            "FSDP's mp_policy": options.options.get("mp_policy"),
            "FSDP's reshard_after_forward": options.options.get("reshard_after_forward"),
        }

    def bind(self) -> None:
        assert self.groups is not None
        self.sharded.strip()
        self._collectives = FSDPCollectives(self.groups, self.weight, self.stopwatch)
        self.sharded.shard(self.groups, self._collectives)
        self._allow_uneven_passes(True)
        self._scan_module()

    def unbind(self) -> None:
        self._end_local_updates()
        self.scale_gradients(1.0)
        self.sharded.strip()
        self.clear_gradients()
        self._allow_uneven_passes(False)
        self.groups = self._collectives = None

    def begin_step(self, is_logical: bool) -> None:
        assert self._collectives is not None
        assert self.groups is not None
        try:
            self.serve_other_ranks()
        except RuntimeError as error:
            if not self.groups.group.explains(error):
                raise
            # Only an error inside `with step:` is recovered from, and the step will meet one.
            supervisor().abort(self.groups.group)
        self._collectives.order = 0
        self._collectives.used.clear()
        self.sharded.begin_step()
        self._allow_uneven_passes(False)
        super().begin_step(is_logical)

    def end_update(self) -> None:
        self._end_local_updates()
        super().end_update()
        self._allow_uneven_passes(True)

    def serve_other_ranks(self) -> None:
        if self.groups and self.groups.uneven:
            self.groups.uneven.serve()
        self.sharded.reshard()

    def check_gradients(self) -> bool:
        return bool(self.gradients())

    def confirm_gradients(self, group: Group, has_gradients: bool) -> None:
        """One collective is the vote, and tells which parameters no rank has used."""
        assert self._collectives is not None
        self.sharded.reshard()
        order, used = self._collectives.order, self._collectives.used
        flags = [order, -order, *(id(parameter) in used for parameter in self.parameters)]
        anywhere = torch.tensor(flags, device="cpu")
        group.finish_collectives()
        group.add_up(anywhere, dist.ReduceOp.MAX)
        highest, minus_lowest, *are_used = anywhere.tolist()
        if highest != -minus_lowest:
            raise BadInput(_OTHER_BLOCKS)
        for parameter, is_used in zip(self.parameters, are_used, strict=True):
            if not is_used and any(are_used):
                parameter.grad = None  # so that the optimizer skips it, as it does without FSDP
        self._confirmed = (False, _count_collectives(group))
        self._local_updates = [LocalUpdates(optimizer) for optimizer in self._state.optimizers]

    def confirm_update(self) -> None:
        """Call it after a vote that has followed the update."""
        self._confirmed = (True, 0)

    @property
    def may_hold_partial_sums(self) -> bool:
        """Whether NCCL has run in or since an update, and no vote has confirmed that."""
        is_confirmed, count = self._confirmed
        return bool(
            self.groups and not is_confirmed and count != _count_collectives(self.groups.group)
        )

    def clip_gradients(self, group: Group, most: float) -> torch.Tensor:
        return self.clip(group, self.gradients(), most)

    def clip(self, group: Group, gradients: list[torch.Tensor], most: float) -> torch.Tensor:
        """Some of the gradients, to a norm that they have together."""
        assert self.groups is not None
        parts = [fsdp_private.local(gradient) for gradient in gradients]
        squares = torch.zeros((), dtype=torch.float64, device="cpu")
        if parts and group.seat.rank in self.groups.topology.replica(0):
            wide = torch.promote_types(parts[0].dtype, torch.float32)
            norms = [
                torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, wide))
                for part in parts
            ]
            squares += torch.stack(norms).double().square().sum().cpu()
        group.add_up(squares)
        norm = squares.sqrt()
        factor = float((most / (norm + 1e-6)).clamp(max=1.0))
        for part in parts if factor != 1 else ():
            part.mul_(factor)
        return norm.to(parts[0]) if parts else norm

    def _end_local_updates(self) -> None:
        while self._local_updates:
            self._local_updates.pop().remove()

    def _allow_uneven_passes(self, is_allowed: bool) -> None:
        if self.groups:
            self.groups.allow_uneven_passes(is_allowed)

    def _scan_module(self) -> None:
        super()._scan_module()
        self.device = self.sharded.device


def _count_collectives(group: Group) -> int:
    return group.communicators.count_collectives() if group.communicators else 0
