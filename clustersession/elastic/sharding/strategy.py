"""FSDP: each rank holds a shard of the state, so the ranks can recover and save only together."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch.distributed.tensor import DTensor

from clustersession.elastic import joining
from clustersession.elastic.group import Group
from clustersession.elastic.joining import RankSummary
from clustersession.elastic.sharding import fsdp_private, inventory, saving, shards
from clustersession.elastic.sharding.adoption import STRATEGY_ATTRIBUTE, AdoptedFSDP
from clustersession.elastic.sharding.capacity import MemoryPlan
from clustersession.elastic.sharding.collectives import MeshGroups
from clustersession.elastic.sharding.copies import CopyingStrategy, on_any_rank
from clustersession.elastic.sharding.initialization import RandomStates, run_init
from clustersession.elastic.sharding.inventory import HeldShards, Inventory
from clustersession.elastic.sharding.model import ShardedModel
from clustersession.elastic.sharding.module import ShardedModule
from clustersession.elastic.sharding.options import FSDP
from clustersession.elastic.sharding.redistribution import ShardSet, redistribute
from clustersession.elastic.sharding.shards import WHOLE
from clustersession.elastic.sharding.snapshots import MemorySnapshot, StateVersion
from clustersession.elastic.state import TrainingState
from clustersession.elastic.strategy import retired_shards
from clustersession.elastic.supervision import SessionSupervisor, supervisor
from clustersession.elastic.transfer import broadcast
from clustersession.elastic.weights_file import WeightsFile
from clustersession.model.errors import CheckpointError, ClusterError
from clustersession.model.orders import Directive

_CALL_BACK_SECONDS = 20.0  # for the controller to hear that an attempt broke before a hand-over
_LOST = "More was lost than the copies in memory cover, so the job goes back to its checkpoint."
_SHARDS_LOST = "Some shards of the model are lost, and no checkpoint of this loop has them."
_NO_ROOM = (
    "The nodes have no memory to spare for copies of each other's shards, so the loss of one takes "
    "the job back to its checkpoint."
)


class ShardedStrategy(CopyingStrategy):
    _module: ShardedModule

    def __init__(self, state: TrainingState, options: FSDP) -> None:
        earlier: ShardedStrategy | None = vars(state.model).get(STRATEGY_ATTRIBUTE)
        module = ShardedModule(state.model, options, earlier._module if earlier else None)
        super().__init__(state, ShardedModel(module, state))
        self._module, self._options = module, options
        self._random = RandomStates(module.device)
        self._live_serial = 0  # that of the live state's split
        self._has_trained = self._is_handed_over = self._is_ahead = False
        self._is_as_built = not isinstance(options, AdoptedFSDP) or options.has_values
        self._parting_error = ""
        self._has_retired = False
        self._identity = ""  # the same on all ranks
        self._on_meta = module.materialize_buffers()
        if not isinstance(options, AdoptedFSDP):
            self._live.check_start(bool(self._on_meta))
        if earlier:
            self._take_over(earlier)
        vars(state.model)[STRATEGY_ATTRIBUTE] = self

    def begin_pass(self) -> None:
        self._live.first_keys = set(self.state.extra)
        retired_shards.pop(self._identity, None)
        if self.model.groups and self.model.groups.group is not supervisor().group:
            self.model.unbind()  # a cell's group is about to end
        if self._is_ahead and self._snapshots.kept:
            self.state.held = False

    def synchronize(self, group: Group, summaries: list[RankSummary], call: int) -> bool:
        supervisor().announce(sharded=True)
        self.state.position.unsure = False  # `leave_attempt` has decided on that
        self._settle()
        inventories = group.exchange(self._inventory(call))
        self._serial = max(it.serial for it in inventories)
        self._identity = f"{summaries[joining.source_of(summaries)].job} {summaries[0].passes}"
        whole = inventory.newest_whole(inventories)
        if whole is None and any(it.has_trained for it in inventories):
            return self._give_up_state(group)
        plan = self._plan(inventories)
        if plan.shortage and not _can_recover():
            raise ClusterError(plan.shortage)
        if plan.shortage:
            supervisor().announce(shortage=plan.shortage)
            return False
        groups = self._groups_for(group, plan)
        if whole and any(it.has_trained for it in inventories):
            self._reshard(groups, *whole)
            joining.carry_decisions(self.state.position, summaries)
        else:
            self._start(groups, inventories, summaries, whole)
        self._is_handed_over, self._is_ahead = False, self.state.position.call != call
        self._refresh, self._secured = "blocking" if self._is_ahead else plan.refresh, None
        self._parting_error, self._has_trained = "", True
        self.secure(group)
        if plan.refresh == "never" and plan.topology.backups and _can_recover():
            supervisor().warn(_NO_ROOM)
        return True

    def check_weights(self, group: Group) -> None:
        """A weight is on one rank, or on replicas that get the same sums."""

    def share_edit(self, group: Group) -> None:
        self._live.make_equal(self._groups)
        self._secured = None

    def hand_over(self, group: Group, directive: Directive) -> None:
        """Shards of ranks that leave go to those that stay, or else into a checkpoint."""
        orders = supervisor()
        orders.wait(lambda: group.aborted or orders.loop_order.directive.serial >= directive.serial)
        self._wait_for_background(group)
        if not any(on_any_rank(group, [orders.loop_order.leave])):
            return
        orders.announce(phase="saving")
        inventories = group.exchange(self._inventory(0, is_leaving=orders.loop_order.leave))
        plan = None if all(it.is_leaving for it in inventories) else self._plan(inventories)
        if plan and not plan.shortage:
            self._move_to(group, plan)
        elif plan or directive.save:
            self._parting_error = self._save_finally(group)
        self._is_handed_over = True

    def leave_attempt(self, cleanly: bool) -> None:
        if self.model.may_hold_partial_sums or (
            self.state.position.unsure and self._snapshots.kept
        ):
            self.state.held = False
        self._settle()
        self.model.confirm_update()
        self.model.unbind()

    def while_waiting(self) -> None:
        """A rank's shard alone makes no checkpoint."""

    def save_before_leaving(self, is_asked: bool) -> str:
        orders = supervisor()
        is_needed = self._has_trained and not self._is_handed_over and orders.loop_order.must_save
        if is_needed and orders.wait(lambda: not orders.loop_order.leave, _CALL_BACK_SECONDS):
            return "Its shard has not been handed over."
        return self._parting_error if is_asked else ""

    def save_weights(self, file: WeightsFile) -> None:
        group = self._groups.group
        wholes = self._gather_on_rank_zero(file.tensors)
        error = file.write(wholes) if group.seat.rank == 0 else ""
        for _ in wholes:  # after a failure too, since the other ranks are sending
            pass
        if error := broadcast(group, error, 0):
            raise CheckpointError(error)

    def retire(self) -> None:
        """The shards stay. A later cell's group gets them through `follow_group`."""
        self.leave_attempt(cleanly=True)
        self._has_retired, self._saved_name = True, None
        retired_shards[self._identity] = self

    def follow_group(self, group: Group) -> None:
        """Outside a job. Without every shard the model stays as it is, and cannot be run."""
        self.state.position.unsure = False
        inventories = group.exchange(self._inventory(0))
        self._serial = max(it.serial for it in inventories)
        whole, plan = inventory.newest_whole(inventories), self._plan(inventories, False)
        if whole and not plan.shortage:
            is_as_built = self._is_as_built  # a new loop may have taken the model over
            self._reshard(self._groups_for(group, plan), *whole)
            self._is_as_built, self.state.held = is_as_built, not is_as_built
            group.barrier()
            self._snapshots.keep_only([])

    def _take_over(self, earlier: "ShardedStrategy") -> None:
        """The model's shards are this loop's start."""
        self._identity = earlier._identity
        if retired_shards.pop(self._identity, None):
            retired_shards[self._identity] = self
        earlier._snapshots.keep_only([])
        self._serial, self._live_serial = earlier._serial, earlier._live_serial
        self._on_meta.update(earlier._on_meta)
        self._is_as_built = earlier._is_as_built or earlier.state.held
        self._has_retired = earlier._has_retired
        self.model.groups, earlier.model.groups = earlier.model.groups, None
        earlier.state.held = False
        if self.model.groups:
            self.model.bind()

    def _inventory(self, call: int, is_leaving: bool = False) -> Inventory:
        """A snapshot of an earlier pass lacks what the script has done since."""
        snapshots, place = self._snapshots, self._module.place
        snapshots.keep_only([it.version for it in snapshots.kept if it.version.call >= call])
        held = [HeldShards(it.version, tuple(it.shards)) for it in snapshots.kept]
        if self.state.held or (self._is_as_built and self._module.is_split):
            held.append(HeldShards(self._version(self._live_serial, place.total), (place.number,)))
        size, memory = self._live.measure(snapshots.nbytes, inventory.own_kernel())
        location, flags = (
            inventory.own_location(),
            (self._has_trained, self._is_as_built, is_leaving),
        )
        return Inventory(location, size, memory, tuple(held), self._serial, *flags)

    def _plan(self, inventories: Sequence[Inventory], is_job: bool = True) -> MemoryPlan:
        return inventory.plan_for(inventories, self._options.replicas, is_job and _can_recover())

    def _groups_for(self, group: Group, plan: MemoryPlan) -> MeshGroups:
        groups = self.model.groups
        if groups and groups.group is group and groups.topology.replicas == plan.topology.replicas:
            groups.allow_uneven_passes(False)
            return groups
        self.model.unbind()
        return MeshGroups(group, plan.topology, is_in_job=group is supervisor().group)

    def _reshard(self, groups: MeshGroups, version: StateVersion, holders: list[list[int]]) -> None:
        """The source stays among the snapshots, until the new split has one of its own."""
        snapshots, reusable = self._snapshots, None
        if version == self._version(self._live_serial, self._module.place.total) and (
            self.state.held or self._is_as_built
        ):
            own = self._live.read()
            reusable = own if own.place == groups.place else None
            own = own if self._module.shard_device.type == "cpu" else own.on_host()
            snapshots.kept.append(MemorySnapshot(version, {own.place.number: own}))
            del own
        else:
            snapshots.keep_only([it.version for it in snapshots.kept if it.version <= version])
        held = next((it.shards for it in snapshots.kept if it.version == version), {})
        description = broadcast(
            groups.group, held[0].description if 0 in held else None, holders[0][0]
        )
        for shard in held.values():
            shards.check_same_dtensors(description, shard.description)
        self._begin_split()
        self._live.free()
        source = ShardSet(description.layouts, holders, {n: it.tensors for n, it in held.items()})
        parts = self._live.receive(groups, description, source, reusable=reusable)
        self._live.install(groups, description, parts)
        self.state.position.unsure = False

    def _begin_split(self) -> None:
        self._serial = self._live_serial = self._serial + 1
        self._is_as_built = False

    def _start(
        self,
        groups: MeshGroups,
        inventories: Sequence[Inventory],
        summaries: list[RankSummary],
        earlier: tuple[StateVersion, list[list[int]]] | None,
    ) -> None:
        """No rank has the state: from the checkpoint, an earlier loop's shards, or the script."""
        group, state, call = groups.group, self.state, self.state.position.call
        loader = self.checkpoints and saving.CheckpointLoader(
            self.checkpoints, state, self._live, self.setup
        )
        names = loader.candidates(group) if loader else []
        is_as_built = all(it.is_as_built for it in inventories)
        if group.seat.rank == 0 and not names:
            all_are_new = not any(summary.has_held_state for summary in summaries)
            joining.check_may_begin(
                self.checkpoints, supervisor().loop_order.trained and all_are_new
            )
        if loader and names:
            needs_init = self._on_meta.keys() - state.model.state_dict().keys()
            if is_as_built and needs_init and not any(it.held for it in inventories):
                self._start_as_built(groups)
            self._begin_split()
            loader.load(groups, names)
            if state.position.call < call:
                self._restart_script(group)
            if group.seat.rank == 0:
                supervisor().announce(resumed=state.position.step)
        elif not is_as_built:
            self._restart_script(group)
        elif earlier:
            self._reshard(groups, *earlier)
        elif isinstance(self._options, AdoptedFSDP):
            self._restart_script(group)
        elif any(it.held for it in inventories):
            raise ClusterError(_SHARDS_LOST)
        else:
            self._start_as_built(groups)

    def _start_as_built(self, groups: MeshGroups) -> None:
        group = groups.group
        own = self._live.read() if group.seat.rank == 0 else None
        on_meta = {n for n, it in enumerate(own.tensors) if it.is_meta} if own else None
        description, on_meta = broadcast(group, (own and own.description, on_meta), 0)
        self._begin_split()
        self._live.free()
        source = ShardSet(description.layouts, [[0]], {0: own and own.tensors})
        parts = self._live.receive(groups, description, source, unfilled=on_meta or ())
        del own, source
        self._live.install(groups, description, parts)
        if self._options.init:
            self.state.held = False
            with self._random.of_rank_zero(groups):
                run_init(self._options.init, self.state.model, groups, self._on_meta)
            self._live.make_equal(groups)
            self.state.held = True

    def _give_up_state(self, group: Group) -> bool:
        """The controller sends rank 0 the checkpoint before the next attempt, if it must."""
        if not _can_recover():
            raise ClusterError(_SHARDS_LOST)
        self._has_trained = self.state.held = False
        self._snapshots.keep_only([])
        supervisor().warn(_LOST)
        supervisor().announce(holds=False)
        group.barrier()
        supervisor().request_regroup(group)
        group.check()
        return False

    def _restart_script(self, group: Group) -> None:
        """The state is from before this pass, and a rank cannot go back in its script."""
        if self._has_retired or not _can_recover():
            raise ClusterError(_SHARDS_LOST)
        self._has_trained = self.state.held = False
        group.barrier()
        supervisor().announce(must_restart=True)
        threading.Event().wait()

    def _move_to(self, group: Group, plan: MemoryPlan) -> None:
        """The ranks that stay get a snapshot of this step that is split for them."""
        groups, own, topology = self._groups, self._live.read(), plan.topology
        old = broadcast(group, own.description, 0)
        new = replace(old, layouts=self._live.layouts_for(old, topology.shards))
        place = topology.places.get(group.seat.rank)
        shard = place and shards.allocate(new, place)
        source = ShardSet(old.layouts, groups.holders, {own.place.number: own.tensors})
        redistribute(group, source, new.layouts, topology.places, shard.tensors if shard else [])
        if plan.refresh == "never":
            topology.backups.clear()
        self._serial += 1
        version = self._version(self._serial, topology.shards)
        self._snapshots.adopt(group, groups.background, topology, version, shard)
        del own, source
        self._live.free()

    def _gather_on_rank_zero(self, tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        groups = self._groups
        for tensor in tensors:
            if not isinstance(tensor, DTensor):
                yield tensor
                continue
            layout, part = shards.layout_of(tensor), fsdp_private.local(tensor).detach()
            source = ShardSet([layout], groups.holders, {groups.place.number: [part]})
            whole = layout.empty(WHOLE, "cpu" if groups.group.seat.rank == 0 else "meta")
            redistribute(groups.group, source, [layout], {0: WHOLE}, [whole])
            yield whole


def _can_recover() -> bool:
    """Under another launcher, the loss of a rank ends all of them."""
    return isinstance(supervisor(), SessionSupervisor)
