"""This rank as a member of successive attempts: joining, obeying, and getting over a failure."""

import threading
import traceback
import weakref
from collections.abc import Callable
from dataclasses import replace

import torch.distributed as dist

from clustersession.elastic import joining, torch_private
from clustersession.elastic.checkpoints import Checkpoints
from clustersession.elastic.edits import Outcome
from clustersession.elastic.group import Group
from clustersession.elastic.joining import Card
from clustersession.elastic.replica import Replica, have_drifted
from clustersession.elastic.state import Parts, TrainingState
from clustersession.elastic.supervision import supervisor
from clustersession.elastic.transfer import gather, hand_over
from clustersession.model.errors import BadInput
from clustersession.model.orders import Directive, Edit
from clustersession.model.records import edit_blob
from clustersession.rank import channel

ALONE_SECONDS = 3.0  # without a new attempt, before a survivor writes a checkpoint
_STOP_SECONDS = 1.0  # for the other ranks to call stop() too
_EDIT_SECONDS = 3.0  # for the other ranks to get through code that has raised on this one
_DRIFTED = (
    "The ranks' weights have drifted apart. Every rank must make the same update: skip a step, or "
    "change a rate, on all ranks or on none."
)


class Member:
    def __init__(
        self,
        state: TrainingState,
        replica: Replica,
        checkpoints: Checkpoints | None,
        run_edit: Callable[[Edit], Outcome],
    ) -> None:
        self.state, self.replica, self._checkpoints = state, replica, checkpoints
        self._run_edit = run_edit
        self._supervisor = supervisor()
        self._job = self._entered_in = ""
        self._data: dict[str, str] = {}
        self._call = 0
        self._agreed: Directive | None = None  # known to all ranks, and not yet obeyed
        self._ahead: Parts | None = None  # a checkpoint's state, from a pass that is yet to come
        self._parted_cleanly = False
        self.joined = False

    @property
    def group(self) -> Group:
        assert self._supervisor.group is not None
        return self._supervisor.group

    def enter(self, data: dict[str, str]) -> None:
        """Begin one pass of the loop, over batches that `data` describes."""
        if self._ahead:  # undo what the script has done on its way past a pass that was over
            self.state.restore(self._ahead.assemble())
        before, boss = self._supervisor, supervisor().for_training()
        self._supervisor = boss
        position = self.state.position
        job = self._entered_in if self._entered_in and boss is before else boss.job_identity()
        if job != self._entered_in:
            # A Loop in a cell worker can outlive its job. Passes and edits count within one.
            self._job = self._entered_in = job
            position.call, position.edits, position.unsure = 0, 0, self.state.held
        if dist.is_initialized() and boss.group is None:
            raise BadInput("The loop makes its own process group: remove init_process_group().")
        if boss.group and boss.group.connected and not dist.is_initialized():
            boss.close_group()  # the script destroyed it after an earlier loop
        boss.models.append(weakref.ref(self.state.model))
        self._call, self._data, self.joined = self._call + 1, data, False
        if position.call < self._call:
            position.call, position.start, position.stopped = self._call, position.step, False
        self.replica.clear_gradients()
        phase = "forming" if boss.group else "waiting"
        boss.announce(phase=phase, checkpoints=self._checkpoints.place if self._checkpoints else "")

    def join(self) -> bool:
        """Returns False if the others, or the checkpoint, are already past this pass."""
        boss, state = self._supervisor, self.state
        group = boss.group or self._take_seat()
        cards = group.exchange(self._card())
        while len({card.passes for card in cards}) > 1:
            if not group.connected:
                group.connect(self.replica.device)
            joining.pass_on_earlier_model(cards, boss.models)
            if boss.passes == min(card.passes for card in cards):
                return False
            cards = group.exchange(self._card())
        joining.check_same_training(cards, group.seat.rank)
        self._job = cards[joining.source_of(cards)].job
        if self._checkpoints:
            self._checkpoints.claim(self._job)
        if not group.connected:
            group.connect(self.replica.device)
        if group.seat.rank == 0 and not any(card.position for card in cards):
            must_resume = boss.loop_order.trained and not any(card.veteran for card in cards)
            if joining.load_or_begin(state, self._checkpoints, cards[0], must_resume):
                boss.announce(resumed=state.position.step)
        joining.equalise(state, cards)
        self.replica.bind()
        self._agreed = _newest([card.directive for card in cards])
        self.joined = True
        boss.announce(holds=True)
        self._ahead = None if state.position.call == self._call else state.take_apart(copy=True)
        return self._ahead is None

    def at_boundary(self) -> None:
        """Do what all ranks must do at the same step. The attempt may be over afterwards."""
        boss, group = self._supervisor, self.group
        group.check()
        directive, self._agreed = self._agreed, None
        news = directive is None and boss.loop_order.directive.serial > boss.status.serial
        if news and group.meets_at(self.state.position.step):
            directive = _newest(group.exchange(boss.loop_order.directive))
        while directive:
            directive = self._obey(directive)

    def save_if_due(self) -> None:
        seat, checkpoints = self.group.seat, self._checkpoints
        step, last_call = self.state.position.step, self._supervisor.loop_order.save_at
        if checkpoints and seat.rank == 0 and checkpoints.is_due(step, last_call):
            checkpoints.save(self.state, seat.attempt, self._data)

    def finish(self) -> None:
        """Returns once every rank has finished, and the last checkpoint is whole."""
        group = self.group
        if self.state.position.stopped and not group.all_arrive("stop", _STOP_SECONDS):
            self._supervisor.call_regroup(group)  # the others are in a step that will not count
            group.check()
        for buffer in self.replica.module.buffers():  # DDP equalises them only before a forward
            dist.broadcast(buffer, 0)
        if have_drifted(self.replica.parameters):
            self._supervisor.warn(_DRIFTED)
        if group.seat.rank == 0:
            self._save_now()
        group.barrier()

    def leave_pass(self) -> None:
        self.replica.scale_gradients(1.0)
        if self._checkpoints:
            self._checkpoints.finish()
        if self.joined:
            self._supervisor.announce(phase="outside")

    def retire(self) -> None:
        """Its job is over, and its process lives on."""
        self._call, self._agreed, self._ahead, self.joined = 0, None, None, False
        self.replica.unbind()
        self.replica.ddp.retired = True
        if self._checkpoints:
            self._checkpoints.release()

    def is_lost_peer(self, error: BaseException) -> bool:
        group = self._supervisor.group
        return bool(group and group.explains(error) and self._supervisor.can_regroup(group))

    def recover_from(self, error: BaseException) -> None:
        self._supervisor.sever(self.group)  # so that no peer is left waiting for us
        text = "".join(traceback.format_exception(error, limit=-8))
        self._supervisor.announce(phase="broken", error=text)
        torch_private.forget_unscaling(self.state.scaler)
        self._part(cleanly=False)

    def _take_seat(self) -> Group:
        boss = self._supervisor
        # Staggered, so that the first survivor's checkpoint spares the others theirs.
        while not (group := boss.take_seat(ALONE_SECONDS * (1 + boss.status.rank))):
            if boss.loop_order.leave:
                self._leave_for_good()
            self._save_now()
        seat = group.seat
        boss.announce(
            phase="forming",
            attempt=seat.attempt,
            rank=seat.rank,
            world_size=seat.world_size,
            error="",
        )
        return group

    def _card(self) -> Card:
        boss, state = self._supervisor, self.state
        return Card(
            boss.passes,
            self._job,
            joining.digest(state),
            self._data,
            replace(state.position) if state.held else None,
            boss.status.holds,
            boss.loop_order.directive,
        )

    def _obey(self, directive: Directive) -> Directive | None:
        """Returns the next directive to obey at this same boundary, if the loop was paused."""
        boss, group = self._supervisor, self.group
        if directive.dissolved >= group.seat.attempt:
            group.barrier()  # rank 0's store must outlast everyone's use of it
            boss.announce(phase="waiting")
            self._part(cleanly=True)
            return None
        if directive.edit and directive.edit.id > self.state.position.edits:
            self._edit(directive.edit)
        boss.announce(phase="paused" if directive.paused else "training", serial=directive.serial)
        if not directive.paused:
            return None
        boss.wait(lambda: group.severed or boss.loop_order.directive.serial > directive.serial)
        group.check()
        return _newest(group.exchange(boss.loop_order.directive))

    def _edit(self, edit: Edit) -> None:
        seat = self.group.seat
        self.state.position.unsure = True
        outcome = self._run_edit(edit)
        self.state.position.edits = edit.id
        self.replica.clear_gradients()
        outcomes: list[object] = [(channel.pickled(None), "")] * seat.world_size
        failed = bool(outcome[1])
        if not self.group.all_arrive(f"edit-{edit.id}", _EDIT_SECONDS * failed) and failed:
            # The others may be waiting for this rank in a collective that it never reached.
            outcomes[seat.rank] = outcome
            channel.deliver(edit_blob(channel.job_id(), edit.id), outcomes)
            self._supervisor.call_regroup(self.group)
            self.group.check()
        outcomes = gather(outcome)
        if seat.rank == 0:
            channel.deliver(edit_blob(channel.job_id(), edit.id), outcomes)
        hand_over(self.state, 0, range(1, seat.world_size))
        self.state.position.unsure = False
        self.replica.bind()  # the edit may have frozen or thawed parameters

    def _part(self, cleanly: bool) -> None:
        self.joined, self._parted_cleanly = False, cleanly
        self.replica.unbind()
        self._supervisor.close_group()

    def _save_now(self) -> None:
        if self._checkpoints and self.state.held:
            self._checkpoints.save(self.state, self._supervisor.status.attempt, self._data)
            self._checkpoints.finish()

    def _leave_for_good(self) -> None:
        boss = self._supervisor
        boss.announce(phase="saving")
        if boss.loop_order.directive.save and (boss.status.rank == 0 or not self._parted_cleanly):
            self._save_now()
        if self._checkpoints:
            self._checkpoints.finish()
        boss.announce(phase="left")
        # The rest of the script is for ranks that finish training. The agent ends this one.
        threading.Event().wait()


def _newest(directives: list[Directive]) -> Directive:
    return max(directives, key=lambda directive: directive.serial)
