"""Takes this rank from one attempt to the next: joining, following directives, and recovering."""

import threading
import traceback
import weakref
from collections.abc import Callable
from dataclasses import replace

import torch.distributed as dist

from clustersession.elastic import joining, torch_private
from clustersession.elastic.agreement import STEPS_BETWEEN_CHECKS, Agreement
from clustersession.elastic.checkpoints import Checkpoints
from clustersession.elastic.edits import Outcome
from clustersession.elastic.group import Group
from clustersession.elastic.joining import RankSummary
from clustersession.elastic.session_checkpoints import SessionCheckpoints
from clustersession.elastic.setup import Setup
from clustersession.elastic.strategy import Strategy
from clustersession.elastic.supervision import SessionSupervisor, supervisor
from clustersession.elastic.transfer import gather
from clustersession.model.errors import BadInput, CheckpointError
from clustersession.model.orders import Directive, Edit
from clustersession.model.records import edit_blob
from clustersession.rank import channel

ALONE_SECONDS = 3.0  # without a new attempt, before a survivor writes a checkpoint
_RETRY_SECONDS = 2.0  # between tries at a parting checkpoint
_STOP_SECONDS = 1.0  # for the other ranks to call stop() too
_EDIT_SECONDS = 3.0  # for the other ranks to get through code that has raised on this one
_ABORT_NEWS_SECONDS = 1.0  # for word of a neighbour's abort to follow its partial results


class RecoveryManager:
    def __init__(
        self,
        strategy: Strategy,
        checkpoints: Checkpoints | None,
        run_edit: Callable[[Edit], Outcome],
    ) -> None:
        self.strategy, self.state, self.replica = strategy, strategy.state, strategy.model
        strategy.checkpoints = checkpoints
        self._run_edit = run_edit
        self._supervisor = supervisor()
        self._job = self._current_job = ""
        self._setup_digest = ""
        self._agreement, self._has_agreed = Agreement(self.state), False
        self._call = 0
        self._agreed: Directive | None = None  # known to all ranks, and not yet followed
        self._failed_edit = 0
        self.joined = False

    @property
    def group(self) -> Group:
        assert self._supervisor.group is not None
        return self._supervisor.group

    @property
    def _directive(self) -> Directive:
        """The newest that this rank has heard of. The others may not have heard it yet."""
        return self._supervisor.loop_order.directive

    def enter(self, setup: Setup) -> None:
        """Begin one pass of the loop."""
        self.strategy.begin_pass()
        before, self._supervisor = self._supervisor, supervisor().for_training()
        position = self.state.position
        job = self._current_job
        if not job or self._supervisor is not before:
            job = self._supervisor.job_identity()
        if job != self._current_job:
            # A Loop in a cell worker can outlive its job. Passes and edits count within one.
            self._job = self._current_job = job
            position.call, position.edits, position.unsure = 0, 0, self.state.held
            self._failed_edit = 0
        group = self._supervisor.group
        if dist.is_initialized() and group is None:
            raise BadInput("The loop makes its own process group: remove init_process_group().")
        if group and group.connected and not dist.is_initialized():
            self._supervisor.close_group()  # the script destroyed it after an earlier loop
        if self.strategy.checkpoints is None and self._supervisor.keeps_checkpoints:
            self.strategy.checkpoints = SessionCheckpoints(self.state, self._supervisor.passes)
        self._supervisor.models.append(weakref.ref(self.state.model))
        self._call, self.joined = self._call + 1, False
        self.strategy.setup, self._setup_digest = setup, setup.digest()
        if position.call < self._call:
            position.call, position.start, position.stopped = self._call, position.step, False
            self.state.bookmark = None
        self.replica.clear_gradients()
        phase = "forming" if self._supervisor.group else "waiting"
        checkpoints = self.strategy.checkpoints
        self._supervisor.announce(
            phase=phase,
            checkpoints=checkpoints.place if checkpoints else "",
            kept_in=checkpoints.kept_in if checkpoints else "",
            save_error=checkpoints.error if checkpoints else "",
            save_was_final=False,
        )

    def join(self) -> bool:
        """Returns False if the others, or the checkpoint, are already past this pass."""
        while (is_in_this_pass := self._try_to_join()) is None:
            self._end_attempt()
        return is_in_this_pass

    def _try_to_join(self) -> bool | None:
        """None if this attempt's ranks cannot train."""
        state = self.state
        self.replica.serve_other_ranks()
        group = self._supervisor.group or self._take_seat()
        group.serve_other_ranks()  # a rank may still be running an earlier loop's model
        summaries = group.exchange(self._summary())
        while len({summary.passes for summary in summaries}) > 1:
            self._connect(group)
            joining.pass_on_earlier_model(group, summaries, self._supervisor.models)
            if self._supervisor.passes == min(summary.passes for summary in summaries):
                return False
            summaries = group.exchange(self._summary())
        joining.check_same_training(group, summaries, self.strategy.setup, state)
        self._job = summaries[joining.source_of(summaries)].job
        if self.strategy.checkpoints:
            self.strategy.checkpoints.claim(self._job)
        self._connect(group)
        if not self.strategy.synchronize(group, summaries, self._call):
            return None
        self._agreement.begin_attempt()
        self._has_agreed = False
        self._agreed = _newest([summary.directive for summary in summaries])
        self.joined = True
        self._supervisor.announce(holds=True)
        return state.position.call == self._call

    @property
    def is_thorough_check_due(self) -> bool:
        """Most disagreements show early, so the first checks come close together."""
        return not self._has_agreed or self._is_periodic_check_due

    @property
    def _is_periodic_check_due(self) -> bool:
        step = self.state.position.step
        return step > 0 and (step % STEPS_BETWEEN_CHECKS == 0 or step.bit_count() == 1)

    def check_agreement(self, data: dict[str, str], thorough: bool) -> None:
        """`data` describes the next batch, where ranks could read different ones."""
        self._agreement.check(self.group, thorough, data)
        self._has_agreed = True

    def check_weights_if_due(self) -> None:
        if self._is_periodic_check_due:
            self.strategy.check_weights(self.group)

    def at_boundary(self) -> None:
        """Do what all ranks must do at the same step. The attempt may be over afterwards."""
        group = self.group
        group.check()
        directive, self._agreed = self._agreed, None
        is_new = directive is None and self._directive.serial > self._supervisor.status.serial
        if is_new and group.meets_at(self.state.position.step):
            directive = _newest(group.exchange(self._directive))
        while directive:
            directive = self._follow(directive)

    def save_if_due(self) -> None:
        self.strategy.after_step(self.group)

    def finish(self) -> None:
        """Returns once every rank has finished, and the last checkpoint is whole."""
        group = self.group
        if self.state.position.stopped and not group.all_arrive("stop", _STOP_SECONDS):
            self._supervisor.request_regroup(group)  # the others are in a step that will not count
            group.check()
        self._agreement.check(group, thorough=True, data={})
        self.strategy.check_weights(group)
        error = self.strategy.finish(group)
        group.barrier()
        # A session fails the job itself, after the script's ending, which may yet save the model.
        # Nobody has asked for its own checkpoint, so under MPI a failure of that is only a warning.
        is_asked_for = self.strategy.checkpoints and not self.strategy.checkpoints.kept_in
        if error and is_asked_for and not isinstance(self._supervisor, SessionSupervisor):
            raise CheckpointError(error)

    def leave_pass(self) -> None:
        self.replica.scale_gradients(1.0)
        if self.strategy.checkpoints:
            self.strategy.checkpoints.finish()
        if self.joined:
            self._supervisor.announce(phase="outside")

    def retire(self) -> None:
        """Reset for another job. A cell worker's process outlives its jobs."""
        self._call, self._agreed, self.joined = 0, None, False
        self.strategy.retire()
        if self.strategy.checkpoints:
            self.strategy.checkpoints.release()
        if isinstance(self.strategy.checkpoints, SessionCheckpoints):
            self.strategy.checkpoints = None

    def is_lost_peer(self, error: BaseException) -> bool:
        group = self._supervisor.group
        return bool(group and group.explains(error) and self._supervisor.can_regroup(group))

    def follows_abort(self, error: BaseException) -> bool:
        """Whether this error in a step may come from the partial results of an aborted collective.

        They can make a script raise anything, even before this rank hears of the abort. If the
        error is the script's own after all, it comes again when the step is redone.
        """
        group = self._supervisor.group
        if not (group and group.uses_nccl and isinstance(error, Exception)):
            return False
        is_aborted = self._supervisor.wait(lambda: group.aborted, _ABORT_NEWS_SECONDS)
        return is_aborted and self._supervisor.can_regroup(group)

    def recover_from(self, error: BaseException) -> None:
        self._supervisor.abort(self.group)  # so that no peer is left waiting for us
        is_explained = self.group.seat.attempt in self._supervisor.loop_order.broken
        text = "" if is_explained else "".join(traceback.format_exception(error, limit=-8))
        self._supervisor.announce(phase="broken", error=text)
        torch_private.forget_unscaling(self.state.scaler)
        self._leave_attempt(cleanly=False)

    def _connect(self, group: Group) -> None:
        if not group.connected:
            group.connect(self.replica.device)
            group.check_collectives()
            self._supervisor.watch(group)

    def _take_seat(self) -> Group:
        # Staggered, so that the first survivor's checkpoint spares the others theirs.
        seconds = ALONE_SECONDS * (1 + self._supervisor.status.rank)
        while not (group := self._supervisor.take_seat(seconds)):
            if self._supervisor.loop_order.leave:
                self._leave_job()
            else:
                self.strategy.while_waiting()
        seat = group.seat
        self._supervisor.announce(
            phase="forming",
            attempt=seat.attempt,
            rank=seat.rank,
            world_size=seat.world_size,
            error="",
            shortage="",
        )
        return group

    def _summary(self) -> RankSummary:
        state = self.state
        return RankSummary(
            self._supervisor.passes,
            self._job,
            self._setup_digest,
            replace(state.position) if state.held else None,
            self._supervisor.status.holds,
            self._directive,
            self._failed_edit,
            not all(parameter.requires_grad for parameter in self.replica.parameters),
        )

    def _follow(self, directive: Directive) -> Directive | None:
        """Returns the next directive to follow at this same boundary, if the loop was paused."""
        group = self.group
        if directive.dissolved >= group.seat.attempt:
            self.strategy.hand_over(group, directive)
            self._end_attempt()
            return None
        if directive.paused or directive.edit:
            self.strategy.secure(group)
        if directive.edit and directive.edit.id > self.state.position.edits:
            self._edit(directive.edit)
        phase = "paused" if directive.paused else "training"
        self._supervisor.announce(phase=phase, serial=directive.serial)
        if not directive.paused:
            return None
        self._supervisor.wait(lambda: group.aborted or self._directive.serial > directive.serial)
        group.check()
        return _newest(group.exchange(self._directive))

    def _edit(self, edit: Edit) -> None:
        seat = self.group.seat
        self.state.position.unsure = True
        outcome = self._run_edit(edit)
        self.state.position.edits = edit.id
        self.replica.clear_gradients()
        outcomes: list[object] = [(channel.pickled(None), "")] * seat.world_size
        failed = bool(outcome[1])
        if not failed:
            self.replica.serve_other_ranks()
        all_arrived = self.group.all_arrive(f"edit-{edit.id}", _EDIT_SECONDS if failed else 0)
        if failed and not all_arrived:
            # The others may be waiting for this rank in a collective that it never reached.
            outcomes[seat.rank], self._failed_edit = outcome, edit.id
            channel.deliver(edit_blob(channel.job_id(), edit.id), outcomes)
            self._supervisor.request_regroup(self.group)
            self.group.check()
        self.group.confirm()
        outcomes = gather(self.group, outcome)
        if seat.rank == 0:
            channel.deliver(edit_blob(channel.job_id(), edit.id), outcomes)
        self.strategy.share_edit(self.group)
        self.state.position.unsure = False
        self._agreement.begin_attempt()
        self.replica.bind()  # the edit may have frozen or thawed parameters
        self.strategy.secure(self.group)

    def _end_attempt(self) -> None:
        self.group.barrier()  # rank 0's store must outlast everyone's use of it
        self._supervisor.announce(phase="waiting")
        self._leave_attempt(cleanly=True)

    def _leave_attempt(self, cleanly: bool) -> None:
        self.joined = False
        self.strategy.leave_attempt(cleanly)
        self._supervisor.close_group(in_background=True)

    def _leave_job(self) -> None:
        """Returns only if this rank is called back, because what it holds is nowhere else."""
        orders = self._supervisor
        self._supervisor.announce(phase="saving")
        while self.strategy.save_before_leaving(self._directive.save):
            if not orders.loop_order.must_save:
                break
            if orders.wait(lambda: not orders.loop_order.leave, _RETRY_SECONDS):
                self._supervisor.announce(phase="waiting")
                return
        if self.strategy.checkpoints:
            self.strategy.checkpoints.finish()
        self._supervisor.announce(phase="left")
        # The rest of the script is for ranks that finish training. The agent ends this one.
        threading.Event().wait()


def _newest(directives: list[Directive]) -> Directive:
    return max(directives, key=lambda directive: directive.serial)
