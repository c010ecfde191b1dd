"""How the ranks of a new attempt come to hold the same state."""

import hashlib
import weakref
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from clustersession.elastic.batches import to_device
from clustersession.elastic.checkpoints import Checkpoints
from clustersession.elastic.state import Position, TrainingState, first_difference
from clustersession.elastic.transfer import broadcast, hand_over
from clustersession.model.errors import CheckpointError, ClusterError
from clustersession.model.orders import Directive


@dataclass(frozen=True)
class Card:
    """What each rank tells the others on arrival."""

    passes: int  # which of the script's loops it is in
    job: str
    model: str  # a digest
    data: dict[str, str]
    position: Position | None  # None unless it holds the state
    veteran: bool  # it has held the state of some loop
    directive: Directive


def digest(state: TrainingState) -> str:
    return hashlib.sha256(repr(state.outline()).encode()).hexdigest()[:16]


def source_of(cards: list[Card]) -> int:
    """The most advanced holder, or rank 0 where nobody holds the state."""
    progress = {
        rank: (p.step, p.edits, not p.unsure, -rank)
        for rank, card in enumerate(cards)
        if (p := card.position)
    }
    return max(progress, key=progress.__getitem__, default=0)


def check_same_training(cards: list[Card], rank: int) -> None:
    source = source_of(cards)
    theirs, ours = cards[source], cards[rank]
    difference = first_difference(theirs.data, ours.data)
    if theirs.model != ours.model:
        difference = "its model or optimizer has other tensors"
    if difference:
        raise ClusterError(f"This rank does not train what rank {source} does: {difference}.")


def pass_on_earlier_model(cards: list[Card], models: "list[weakref.ref[nn.Module]]") -> None:
    """A rank that skips a finished loop gets the model that came of it, such as a teacher."""
    behind = min(card.passes for card in cards)
    source = max(range(len(cards)), key=lambda rank: (cards[rank].passes, cards[rank].veteran))
    weights = None
    model = models[behind - 1]()
    if dist.get_rank() == source and model is not None and model is not models[behind]():
        weights = to_device(model.state_dict(), torch.device("cpu"))
    weights = broadcast(weights, source)
    if len(models) == behind and weights is not None and model is not None:
        model.load_state_dict(weights)


def load_or_begin(
    state: TrainingState, checkpoints: Checkpoints | None, card: Card, must_resume: bool
) -> bool:
    """On rank 0, where no rank holds the state. Returns whether a checkpoint was loaded."""
    call = state.position.call
    data = checkpoints.load(state) if checkpoints else None
    if data is None and must_resume:
        where = f"in {checkpoints.folder} yet" if checkpoints else "at all"
        raise CheckpointError(
            f"Every rank that held the state was lost, and there is no checkpoint {where}. "
            "The job does not start again from step 0"
        )
    if data and state.position.call == call and (difference := first_difference(data, card.data)):
        raise CheckpointError(f"The checkpoint is of a run on other batches: {difference}.")
    state.held = True
    return data is not None


def equalise(state: TrainingState, cards: list[Card]) -> None:
    source = source_of(cards)
    held = [card.position for card in cards if card.position]
    best = cards[source].position
    unsure = any(position.unsure for position in held)
    receivers = [
        rank
        for rank, card in enumerate(cards)
        if rank != source and (unsure or not _same_state(card.position, best))
    ]
    hand_over(state, source, receivers)
    if held:
        position = state.position
        position.unsure = False
        position.stopped = any(other.stopped for other in held)
        # An `every` function may communicate, so if one rank has yet to run it, all do.
        position.evaluated = min(other.evaluated for other in held)


def _same_state(one: Position | None, other: Position | None) -> bool:
    if one is None or other is None:
        return False
    return (one.step, one.edits, one.evaluated) == (other.step, other.edits, other.evaluated)
