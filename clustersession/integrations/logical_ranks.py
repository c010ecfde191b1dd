"""Runs the ranks of the job's first size on however many processes there are now.

A process mirrors one logical rank, whose effects on the script's objects stay. Those of any other
that it runs are undone, apart from the numbers that belong to that rank.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from clustersession.elastic.averaging import broadcast_buffers
from clustersession.elastic.local_model import LocalModel
from clustersession.elastic.supervision import supervisor
from clustersession.integrations import attributes, moving_tensors, script_collectives
from clustersession.integrations.attributes import AttributeOwner, Export, Key, SavedAttributes
from clustersession.integrations.batch_sources import BatchPlace

_START, _DISCARDED = -1, -2  # in place of a logical rank, for buffers
_SAMPLED_PASSES = 64
_COMMUNICATES = (
    "The training step makes collectives of its own. It survives a kill, but if its loss depends "
    "on them, steps on any number of ranks other than {size} give another result."
)
_LARGE = (
    "The training step keeps `{name}` from one batch to the next, which is too large to copy "
    "between ranks. If the loss depends on it, a kill or a rescale changes the result."
)


class LogicalBatch(NamedTuple):
    place: BatchPlace
    counts: bool  # or else it is another process's, and run here only to take part in collectives
    is_mirrored: bool
    is_split: bool = False  # other rounds of its logical rank may run in other processes


@dataclass
class StepEffects:
    """What the script's steps have been seen to do. It decides how they can be shared out."""

    keeps_state: bool = False
    changes_buffers: bool = False
    moves_frozen: bool = False
    communicates: bool = False
    warned: bool = False

    def merge(self, other: dict[str, bool]) -> None:
        vars(self).update({name: True for name, seen in other.items() if seen})


class LogicalRanks:
    def __init__(self, size: int, replica: LocalModel) -> None:
        self.size, self._replica = size, replica
        self.effects = StepEffects()
        self.values: dict[int, dict[Key, Export]] = {}  # what steps assign, by logical rank
        self.owners: dict[str, AttributeOwner] = {}  # whose attributes a step may change
        self.accumulators: dict[str, AttributeOwner] = {}  # to which every logical rank may add
        self._rank, self._world_size = 0, size
        self._changes: dict[int, dict[Key, Export]] = {}
        self._since_step: SavedAttributes | None = None
        self._buffers: dict[int, list[torch.Tensor]] = {}  # by logical rank
        self._buffer_places: list[tuple[torch.nn.Module, str]] = []
        self._buffer_marks: list[tuple[int, int]] = []
        self._in_buffers_of: int | None = None
        self._passes = 0

    @property
    def mirrored(self) -> int:
        return self._rank % self.size

    @property
    def hosted(self) -> list[int]:
        """With the mirrored one last, since each begins from the state before that one's."""
        return [*range(self._rank + self._world_size, self.size, self._world_size), self.mirrored]

    def assign(self, rank: int, world_size: int) -> None:
        self.forget_overwritten()
        self._rank, self._world_size = rank, world_size
        self.adopt(self.values)
        self._buffer_places = [
            (module, name)
            for module in self._replica.module.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]

    def adopt(self, values: dict[int, dict[Key, Export]]) -> None:
        """After a rollback or a transfer."""
        self.values = values
        self._apply(self.mirrored)
        self._watch_hooks()

    def copy_of_values(self) -> dict[int, dict[Key, Export]]:
        self.forget_overwritten()
        return {rank: dict(values) for rank, values in self.values.items()}

    def share(self, first: int, rounds: int, may_split: bool) -> list[LogicalBatch]:
        """This process's work in these rounds, in order.

        Args:
            first: The first round.
            rounds: How many there are.
            may_split: Whether one logical rank's rounds may go to different processes.
        """
        rank, world_size, effects = self._rank, self._world_size, self.effects
        is_bound = effects.keeps_state or effects.changes_buffers or effects.communicates
        is_bound |= effects.moves_frozen
        must_match = effects.communicates or self._replica.needs_equal_passes
        if may_split and not is_bound and world_size != self.size:
            places = [
                BatchPlace(first + n // self.size, n % self.size) for n in range(rounds * self.size)
            ]
            own = [LogicalBatch(place, True, False, True) for place in places[rank::world_size]]
            passes = math.ceil(len(places) / world_size) if must_match else 1
            padding = LogicalBatch(places[rank % len(places)], False, False, True)
            return [padding] * (passes - len(own)) + own
        hosted, work = self.hosted, []
        lacking = math.ceil(self.size / world_size) - len(hosted) if must_match else 0
        for number in range(first, first + rounds):
            work += [LogicalBatch(BatchPlace(number, self.mirrored), False, False)] * lacking
            work += [
                LogicalBatch(BatchPlace(number, each), rank < self.size, each == self.mirrored)
                for each in hosted
            ]
        return work

    def begin_step(self) -> None:
        self._changes, self._buffers, self._in_buffers_of = {}, {}, None
        self._buffer_marks = self._marks()
        if self.effects.changes_buffers and self._world_size != self.size:
            self._buffers[_START] = [buffer.clone() for buffer in self._live_buffers()]

    def forget_overwritten(self) -> None:
        """What a hook has assigned since the last step holds for all logical ranks."""
        changed = self._since_step.changed() if self._since_step else []
        for values in self.values.values():
            for key in changed:
                values.pop(key, None)

    @contextlib.contextmanager
    def running(self, microbatch: LogicalBatch, is_last: bool) -> Iterator[None]:
        """Around one forward and backward pass. The last of a step averages the gradients."""
        rank, replica = microbatch.place.rank, self._replica
        self.forget_overwritten()
        before = SavedAttributes(self.owners)
        totals = None if microbatch.counts else SavedAttributes(self.accumulators)
        is_other = not microbatch.is_mirrored and self._apply(rank)
        start = SavedAttributes(self.owners) if is_other else before
        self._switch_buffers(rank if microbatch.counts else _DISCARDED)
        replica.reduce_after_pass(is_last)
        # DDP or FSDP divides by the number of processes, where the script expects its first size.
        replica.scale_gradients(self._world_size / self.size if microbatch.counts else 0)
        self._passes += 1
        marks = self._frozen_marks()
        is_undone = self.effects.moves_frozen and not microbatch.is_mirrored
        undo = moving_tensors.remember(self.frozen() if is_undone else [])
        with script_collectives.watching(self._notice_collective):
            yield
        if self._frozen_marks() != marks:
            self._notice("moves_frozen", False)
        undo()
        changed = start.changed()
        if changed:
            self._notice("keeps_state", microbatch.is_split)
        if not self.effects.changes_buffers and self._marks() != self._buffer_marks:
            self._notice("changes_buffers", self._world_size != self.size)
        if microbatch.counts:
            self._record(rank, changed)
        if not microbatch.is_mirrored and (changed or is_other):
            before.restore()
        if totals:
            totals.restore()
        self._watch_hooks()

    def outcome(self) -> tuple[dict[str, bool], dict[int, dict[Key, Export]]] | None:
        """What the other processes must hear of the microbatches since the last call."""
        changes, self._changes = self._changes, {}
        return (vars(self.effects), changes) if any(vars(self.effects).values()) else None

    def take_in(self, outcomes: list[Any]) -> None:
        for effects, changes in filter(None, outcomes):
            self.effects.merge(effects)
            for rank, values in changes.items():
                self.values.setdefault(rank, {}).update(values)

    def end_step(self) -> None:
        """The update then gives every process logical rank 0's buffers, as DDP would."""
        self._switch_buffers(self.mirrored)

    @contextlib.contextmanager
    def with_rank_zeros_buffers(self) -> Iterator[None]:
        """For an evaluation in the middle of a step, when each logical rank has its own."""
        live = self._live_buffers() if self.effects.changes_buffers else []
        own = [buffer.clone() for buffer in live]
        if live:
            broadcast_buffers(live, 0)
        yield
        for buffer, value in zip(live, own, strict=True):
            buffer.data.copy_(value)

    def frozen(self) -> list[torch.Tensor]:
        """A step works on copies of sharded weights, so it cannot move those."""
        weights = (it for it in self._replica.parameters if not it.requires_grad)
        return [weight for weight in weights if not attributes.is_sharded(weight)]

    def _frozen_marks(self) -> list[object]:
        """A write through `.data` leaves no version, so the first passes look at values too."""
        frozen = [] if self.effects.moves_frozen else self.frozen()
        marks: list[object] = [(weight.data_ptr(), weight._version) for weight in frozen]
        if frozen and self._passes <= _SAMPLED_PASSES:
            marks += moving_tensors.sample_of(frozen)
        return marks

    def _watch_hooks(self) -> None:
        self._since_step = SavedAttributes(self.owners) if self.values else None

    def _notice(self, effect: str, spoils_step: bool) -> None:
        if not getattr(self.effects, effect):
            setattr(self.effects, effect, True)
            if spoils_step:  # the next attempt shares it out in a way that allows for this
                group = supervisor().group
                assert group is not None
                supervisor().request_regroup(group)
                group.check()

    def _notice_collective(self) -> None:
        if not self.effects.communicates:
            supervisor().warn(_COMMUNICATES.format(size=self.size))
        self._notice("communicates", self._world_size != self.size)

    def _record(self, rank: int, changed: list[Key]) -> None:
        for key in changed:
            value = attributes.value_of(self.owners, key)
            if attributes.is_small_value(value):
                exported = attributes.export(
                    attributes.mapped(value, functools.partial(_copy_to, "cpu"))
                )
                assert exported is not None
                self._changes.setdefault(rank, {})[key] = exported
                self.values.setdefault(rank, {})[key] = exported
            elif isinstance(value, torch.Tensor) and not self.effects.warned:
                self.effects.warned = True
                supervisor().warn(_LARGE.format(name=key[1]))

    def _apply(self, rank: int) -> bool:
        values = self.values.get(rank, {})
        for (owner, name), (form, content) in values.items():
            if owner in self.owners:
                current = attributes.value_of(self.owners, (owner, name))
                device = current.device if torch.is_tensor(current) else self._replica.device
                placed = attributes.mapped(content, functools.partial(_copy_to, device))
                attributes.assign(self.owners[owner].target, name, Export(form, placed))
        return bool(values)

    def _live_buffers(self) -> list[torch.Tensor]:
        return [getattr(module, name) for module, name in self._buffer_places]

    def _marks(self) -> list[tuple[int, int]]:
        return [(id(buffer), buffer._version) for buffer in self._live_buffers()]

    def _switch_buffers(self, rank: int) -> None:
        previous, self._in_buffers_of = self._in_buffers_of, rank
        if previous is None or previous == rank or _START not in self._buffers:
            return
        live = self._live_buffers()
        self._buffers[previous] = [buffer.clone() for buffer in live]
        for buffer, value in zip(live, self._buffers.get(rank, self._buffers[_START]), strict=True):
            buffer.data.copy_(value)


def _copy_to(device: torch.device | str, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(device, copy=True)
