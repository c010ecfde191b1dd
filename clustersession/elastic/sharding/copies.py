"""When the ranks copy their shards: into snapshots in memory, and from those into checkpoints."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from clustersession.elastic.group import Group
from clustersession.elastic.sharding import capacity, saving
from clustersession.elastic.sharding.capacity import Refresh
from clustersession.elastic.sharding.collectives import MeshGroups
from clustersession.elastic.sharding.model import NOT_SHARDED_HERE, ShardedModel
from clustersession.elastic.sharding.resharding import LiveShard
from clustersession.elastic.sharding.snapshots import MemorySnapshots, StateVersion
from clustersession.elastic.state import TrainingState
from clustersession.elastic.strategy import Strategy
from clustersession.elastic.supervision import supervisor
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import BadInput


class CopyingStrategy(Strategy):
    """The part of `ShardedStrategy` that runs while the ranks stay the same."""

    model: ShardedModel

    def __init__(self, state: TrainingState, model: ShardedModel) -> None:
        super().__init__(state, model)
        self._live, self._snapshots = LiveShard(state, model), MemorySnapshots()
        self._refresh: Refresh = "never"
        self._serial = 0  # the last that a snapshot or a split has got
        self._secured: StateVersion | None = None
        self._saved_name: tuple[int, ...] | None = None

    def after_step(self, group: Group) -> None:
        position, checkpoints = self.state.position, self.checkpoints
        is_sending = self._snapshots.is_sending
        flags = [
            is_sending,
            not self._snapshots.is_due or bool(checkpoints and checkpoints.is_writing),
            self._wants_checkpoint(group),
            bool(checkpoints and not checkpoints.has_saved(position)),
            position.stopped,
        ]
        is_sending, is_early, is_due, is_unsaved, position.stopped = on_any_rank(group, flags)
        self.model.confirm_update()
        if not is_sending:
            self._snapshots.drop_older()
        if is_due and is_unsaved:
            self._save(group)
        elif not (is_sending or is_early):
            self._take_snapshot(group, self._refresh)
        self._note_earliest_step()

    def secure(self, group: Group) -> None:
        self._wait_for_background(group)
        self._take_snapshot(group, "never" if self._refresh == "never" else "blocking")
        self._note_earliest_step()

    def save_now(self, group: Group) -> None:
        if self.checkpoints and any(
            on_any_rank(group, [not self.checkpoints.has_saved(self.state.position)])
        ):
            self._save(group)

    def finish(self, group: Group) -> str:
        """The snapshots cover only this pass, so a later loss goes back to this checkpoint."""
        self._wait_for_background(group)
        checkpoints = self.checkpoints if group.seat.rank == 0 else None
        is_due = bool(checkpoints and checkpoints.is_worth_writing())
        return self._save_finally(group) if any(on_any_rank(group, [is_due])) else ""

    @property
    def _groups(self) -> MeshGroups:
        if self.model.groups is None:
            raise BadInput(NOT_SHARDED_HERE)
        return self.model.groups

    def _version(self, serial: int, total: int) -> StateVersion:
        now = self.state.position
        return StateVersion(now.call, now.step, now.edits, now.stage, now.evaluated, serial, total)

    def _note_earliest_step(self) -> None:
        steps = (it.version.step for it in self._snapshots.kept)
        self.state.earliest_step = min(steps, default=None)

    def _settle(self) -> None:
        """What a broken refresh has completed still counts, and its failure is known by now."""
        with log_and_ignore(RuntimeError):
            self._snapshots.finish()

    def _wait_for_background(self, group: Group) -> None:
        self._snapshots.finish()
        if self.checkpoints:
            self.checkpoints.finish()
        group.barrier()
        self.model.confirm_update()

    def _take_snapshot(self, group: Group, refresh: Refresh) -> None:
        groups = self._groups
        if self._secured == (moment := self._version(0, 0)):
            self._snapshots.drop_older()
            return
        if refresh == "never":
            if self._snapshots.kept:  # those from which it has resharded
                self._snapshots.keep_only([])
            return
        self._secured, self._serial = moment, self._serial + 1
        version = self._version(self._serial, groups.place.total)
        take = self._snapshots.begin_refresh if refresh == "background" else self._snapshots.refresh
        take(group, groups.background, groups.topology, version, self._live.read())

    def _wants_checkpoint(self, group: Group) -> bool:
        """Rank 0 keeps the schedule, and any node's allocation may be about to end."""
        deadline = supervisor().loop_order.save_at
        if self.checkpoints and group.seat.rank == 0:
            return self.checkpoints.is_due(self.state.position.step, deadline)
        return bool(self.checkpoints and self.checkpoints.has_reached(deadline))

    def _save(self, group: Group) -> None:
        """From the newest snapshot, which is not refreshed until the checkpoint is written."""
        groups, checkpoints = self._groups, self.checkpoints
        assert checkpoints is not None
        self._wait_for_background(group)
        self._snapshots.drop_older()
        self._take_snapshot(group, self._refresh)
        if self._snapshots.kept:
            shard = self._snapshots.kept[-1].shards[groups.place.number]
        else:  # one rank, or no recovery in place, or no memory
            shard = self._live.read()
            shard = shard.on_host() if capacity.has_room_for(shard.nbytes) else shard
        # A pass begins at the step where the last one ended, and that folder must not change.
        now = self.state.position
        name = (group.seat.attempt, now.step, now.edits, now.stage)
        is_new, self._saved_name = name != self._saved_name or bool(checkpoints.error), name
        is_writer = is_new and group.seat.rank in groups.topology.replica(0)
        write = saving.writer_for(groups, shard, checkpoints) if is_writer else None
        checkpoints.save_shard(self.state, group.seat.attempt, self.setup.data, write)
        if shard.is_live:
            checkpoints.finish()

    def _save_finally(self, group: Group) -> str:
        if not self.checkpoints:
            return ""
        self.save_now(group)
        self._wait_for_background(group)
        return self.checkpoints.finish_last()


def on_any_rank(group: Group, flags: Sequence[bool]) -> list[bool]:
    """It also confirms every collective so far."""
    anywhere = torch.tensor(flags, dtype=torch.int64, device="cpu")
    group.finish_collectives()
    group.add_up(anywhere, dist.ReduceOp.MAX)
    return [bool(flag) for flag in anywhere.tolist()]
