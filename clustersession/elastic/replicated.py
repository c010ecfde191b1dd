"""DDP: every rank holds the whole state, so any survivor can hand it on or save it."""

import os

import torch.distributed as dist

from clustersession.elastic import agreement, joining
from clustersession.elastic.group import Group
from clustersession.elastic.joining import RankSummary
from clustersession.elastic.replica import Replica
from clustersession.elastic.state import PackedState, TrainingState
from clustersession.elastic.strategy import Strategy
from clustersession.elastic.supervision import supervisor
from clustersession.elastic.transfer import send_state
from clustersession.elastic.weights_file import WeightsFile
from clustersession.model.errors import CheckpointError
from clustersession.model.orders import Directive


class ReplicatedStrategy(Strategy):
    model: Replica

    def __init__(self, state: TrainingState, model: Replica) -> None:
        super().__init__(state, model)
        # A checkpoint's state, from a pass of the loop that the script has not reached yet.
        self._later_state: PackedState | None = None
        self._left_cleanly = False

    def begin_pass(self) -> None:
        if self._later_state:
            self.state.restore(self._later_state.unpack())

    def synchronize(self, group: Group, summaries: list[RankSummary], call: int) -> bool:
        state = self.state
        if group.seat.rank == 0 and not any(summary.position for summary in summaries):
            all_are_new = not any(summary.has_held_state for summary in summaries)
            must_resume = supervisor().loop_order.trained and all_are_new
            if joining.load_or_begin(state, self.checkpoints, self.setup, must_resume):
                supervisor().announce(resumed=state.position.step)
        joining.synchronize_state(group, state, summaries)
        self.model.bind()
        self._later_state = None if state.position.call == call else state.snapshot()
        return True

    def check_weights(self, group: Group) -> None:
        agreement.check_weights(group, self.state, self.model.ignored)

    def after_step(self, group: Group) -> None:
        step, deadline = self.state.position.step, supervisor().loop_order.save_at
        if self.checkpoints and group.seat.rank == 0 and self.checkpoints.is_due(step, deadline):
            self._save()

    def save_now(self, group: Group) -> None:
        if group.seat.rank == 0:
            self._save()

    def secure(self, group: Group) -> None:
        """It always is."""

    def share_edit(self, group: Group) -> None:
        send_state(group, self.state, 0, range(1, group.seat.world_size))

    def hand_over(self, group: Group, directive: Directive) -> None:
        """The ranks that stay lack nothing."""

    def finish(self, group: Group) -> str:
        if group.seat.rank != 0 or not self.checkpoints:
            return ""
        self.checkpoints.finish()
        return self._save_finally() if self.checkpoints.is_affordable() else ""

    def leave_attempt(self, cleanly: bool) -> None:
        self._left_cleanly = cleanly
        self.model.unbind()

    def while_waiting(self) -> None:
        self._save()  # in the background, as a seat may come

    def save_before_leaving(self, is_asked: bool) -> str:
        is_writer = supervisor().status.rank == 0 or not self._left_cleanly
        return self._save_finally() if is_asked and is_writer else ""

    def save_weights(self, file: WeightsFile) -> None:
        is_connected = dist.is_initialized()
        rank = dist.get_rank() if is_connected else int(os.environ.get("RANK", "0"))
        if rank == 0 and (error := file.write(iter(file.tensors))):
            raise CheckpointError(error)
        if group := supervisor().group if is_connected else None:
            group.barrier()
        elif is_connected:  # in a later cell
            dist.barrier()

    def retire(self) -> None:
        self._later_state = None
        self.model.unbind()
        self.model.ddp.retired = True

    def _save(self) -> None:
        if self.checkpoints and self.state.held:
            self.checkpoints.save(self.state, supervisor().status.attempt, self.setup.data)

    def _save_finally(self) -> str:
        """Returns why it failed, if it did."""
        if not (self.checkpoints and self.state.held):
            return ""
        self.checkpoints.finish()  # so that one that fails just now gets another try
        self._save()
        return self.checkpoints.finish_last()
