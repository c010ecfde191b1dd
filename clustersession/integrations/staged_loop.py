"""The elastic loop, with a framework's stages where a script's own loop has `every` functions."""

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

import torch

from clustersession.elastic import Loop
from clustersession.elastic.edits import Outcome
from clustersession.elastic.local_model import LocalModel
from clustersession.elastic.replica import Replica
from clustersession.elastic.schedule import Order
from clustersession.elastic.state import Position
from clustersession.integrations.patching import replaced
from clustersession.model.orders import Edit

if TYPE_CHECKING:
    from clustersession.elastic.sharding.model import ShardedModel

_LIBRARIES = (
    "clustersession",
    "transformers",
    "accelerate",
    "trl",
    "lightning",
    "pytorch_lightning",
)


class StagedLoop(Loop):
    def __init__(self, run_stages: Callable[[], None], *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        strategy = self._manager.strategy
        self._strategy, self._run_stages, self.script_frame = strategy, run_stages, _script_frame()
        self.replica: LocalModel = strategy.model
        self.is_sharded = not isinstance(self.replica, Replica)
        if isinstance(self.replica, Replica):
            self.replica.ddp.skips_when_alone = True
        else:
            self.model = self.replica.module  # under FSDP2, a framework's script sees no wrapper
        self.is_lost_peer = self._manager.is_lost_peer
        self.total_steps: int | None = None

    @property
    def position(self) -> Position:
        return self._state.position

    @property
    def earliest_step(self) -> int:
        """To which a lost node could take the state back, short of a checkpoint."""
        earliest = self._state.earliest_step
        return self.position.step if earliest is None else earliest

    def save_now(self) -> None:
        """Begin to write the session's checkpoint. All ranks call this."""
        self._strategy.save_now(self._manager.group)

    def secure(self) -> None:
        """So that a lost node does not take the state back from here. All ranks call this."""
        self._strategy.secure(self._manager.group)

    def clip_shards(self, parameters: Iterable[torch.Tensor], most: float) -> torch.Tensor:
        """Returns the norm before. Unlike DTensor's sums, it is given up when a peer is lost."""
        gradients = [it.grad for it in parameters if it.grad is not None]
        return cast("ShardedModel", self.replica).clip(self._manager.group, gradients, most)

    def finish_saving(self) -> bool:
        """Returns whether there is a place for checkpoints, and the last write has succeeded."""
        checkpoints = self._strategy.checkpoints
        if checkpoints:
            checkpoints.finish()
        return bool(checkpoints and not checkpoints.error)

    def _total_steps(self, order: Order) -> int | None:
        return self.total_steps

    def _run_periodic(self, seed: int) -> None:
        self._run_stages()

    def _refuse_direct_step(self, *arguments: Any) -> None:
        """To save an optimizer that has no state, torch first has it step at a rate of zero."""
        if any(group["lr"] for group in arguments[0].param_groups):
            super()._refuse_direct_step()

    def _run_edit(self, edit: Edit) -> Outcome:
        with replaced(self, _caller=self.script_frame):
            return super()._run_edit(edit)


def _script_frame() -> FrameType:
    """Where the script has called the framework."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return frame
