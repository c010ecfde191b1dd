"""How the ranks of a new attempt come to hold the same state."""

import weakref
from dataclasses import dataclass, replace

import torch
from torch import nn

from clustersession.elastic.batches import to_device
from clustersession.elastic.checkpoints import Checkpoints
from clustersession.elastic.group import Group
from clustersession.elastic.setup import Setup
from clustersession.elastic.state import Position, TrainingState
from clustersession.elastic.transfer import broadcast, send_state
from clustersession.model.errors import CheckpointError, ClusterError
from clustersession.model.orders import Directive

_SHARDED = "sharded"


@dataclass(frozen=True)
class RankSummary:
    """What each rank tells the others on arrival."""

    passes: int  # which of the script's loops it is in
    job: str
    setup: str  # a digest
    position: Position | None  # None unless it holds the state
    has_held_state: bool  # of this loop or an earlier one
    directive: Directive
    failed_edit: int  # the last one that raised here, and ended its attempt
    has_frozen_weights: bool = False


def source_of(summaries: list[RankSummary]) -> int:
    """The most advanced holder, or rank 0 where nobody holds the state."""
    progress = {
        rank: (p.step, p.edits, p.stage, not p.unsure, -rank)
        for rank, summary in enumerate(summaries)
        if (p := summary.position)
    }
    return max(progress, key=progress.__getitem__, default=0)


def check_same_training(
    group: Group, summaries: list[RankSummary], setup: Setup, state: TrainingState
) -> None:
    if len({summary.setup for summary in summaries}) == 1:
        return
    source, rank = source_of(summaries), group.seat.rank
    setups = group.exchange(replace(setup, present_outline=state.outline()))
    if difference := setups[rank].difference_from(setups[source]):
        raise ClusterError(f"Rank {rank} does not train what rank {source} does: {difference}.")


def pass_on_earlier_model(
    group: Group, summaries: list[RankSummary], models: "list[weakref.ref[nn.Module]]"
) -> None:
    """A rank that skips a finished loop gets the model that came of it, such as a teacher."""
    behind = min(summary.passes for summary in summaries)
    source = max(
        range(len(summaries)),
        key=lambda rank: (summaries[rank].passes, summaries[rank].has_held_state),
    )
    weights = None
    model = models[behind - 1]()
    if group.seat.rank == source and model is not None and model is not models[behind]():
        is_sharded = any(hasattr(it, "device_mesh") for it in model.parameters())
        weights = _SHARDED if is_sharded else to_device(model.state_dict(), torch.device("cpu"))
    weights = broadcast(group, weights, source)
    if len(models) == behind and weights == _SHARDED:
        raise ClusterError("A rank cannot join once the script has gone on from a sharded model.")
    if len(models) == behind and weights is not None and model is not None:
        model.load_state_dict(weights)


def load_or_begin(
    state: TrainingState, checkpoints: Checkpoints | None, setup: Setup, must_resume: bool
) -> bool:
    """On rank 0, where no rank holds the state. Returns whether a checkpoint was loaded."""
    call = state.position.call
    data = checkpoints.load(state) if checkpoints else None
    if data is None:
        check_may_begin(checkpoints, must_resume)
    elif state.position.call == call:
        check_same_batches(setup, data)
    state.held = True
    return data is not None


def check_may_begin(checkpoints: Checkpoints | None, must_resume: bool) -> None:
    """From the script's own start, since there is no checkpoint of this loop."""
    # The session's checkpoint may be of a later loop, with none having been due in this one.
    is_of_later_loop = checkpoints and checkpoints.kept_in and checkpoints.has_any()
    if must_resume and not is_of_later_loop:
        where = f"in {checkpoints.folder} yet" if checkpoints else "at all"
        raise CheckpointError(
            f"Every rank that held the state was lost, and there is no checkpoint {where}. "
            "The job does not start again from step 0"
        )


def check_same_batches(setup: Setup, data: dict[str, str]) -> None:
    if data and (difference := setup.data_difference_from(data)):
        raise CheckpointError(f"The checkpoint is of a run on other batches: {difference}.")


def carry_decisions(position: Position, summaries: list[RankSummary]) -> None:
    """Into a state that may be older than what the ranks held. An edit that failed is not rerun."""
    position.edits = max(position.edits, *(summary.failed_edit for summary in summaries))
    held = [summary.position for summary in summaries if summary.position]
    position.stopped |= any(it.stopped for it in held if it.step == position.step)


def synchronize_state(group: Group, state: TrainingState, summaries: list[RankSummary]) -> None:
    """Give the most advanced state to every rank that may lack it."""
    source = source_of(summaries)
    held = [summary.position for summary in summaries if summary.position]
    best = summaries[source].position
    unsure = any(position.unsure for position in held)
    receivers = [
        rank
        for rank, summary in enumerate(summaries)
        if rank != source and (unsure or not _same_state(summary.position, best))
    ]
    send_state(group, state, source, receivers, summaries[source].has_frozen_weights)
    if held:
        position = state.position
        position.unsure = False
        position.stopped = any(other.stopped for other in held)
        # An `every` function may communicate, so if one rank has yet to run it, all do.
        position.evaluated = min(other.evaluated for other in held)


def _same_state(one: Position | None, other: Position | None) -> bool:
    if one is None or other is None:
        return False
    counts = ("step", "edits", "evaluated", "stage")
    return all(getattr(one, name) == getattr(other, name) for name in counts)
