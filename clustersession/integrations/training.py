"""One call of a framework's training, cut into parts that can each be done again.

A step is one optimizer update. Between two steps come stages, such as logging, evaluating and
saving. A part that a lost rank interrupts is rolled back, and is done again by the next attempt.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import nn

from clustersession.elastic import Step
from clustersession.elastic.supervision import supervisor
from clustersession.integrations import (
    attributes,
    fake_group,
    job,
    peers,
    randomness,
    rank_variables,
)
from clustersession.integrations.attributes import AttributeOwner, SavedAttributes
from clustersession.integrations.batch_sources import BatchPlace, BatchSource, StreamSource
from clustersession.integrations.logical_ranks import LogicalBatch, LogicalRanks
from clustersession.integrations.moving_tensors import MovingTensors
from clustersession.integrations.patching import do_nothing, replaced
from clustersession.integrations.script_state import AttributeOwners, LeaderSetUp, ScriptState
from clustersession.integrations.staged_loop import StagedLoop
from clustersession.model.errors import ClusterError
from clustersession.model.words import counted
from clustersession.rank.reporting import reporter

_ENDLESS = 1 << 60
_RESTARTS = (
    "Rank 0 has gone, and the script has set `{name}` for that process alone. So the ranks start "
    "again, and go on from this step."
)
_LACKS_LEADER = (
    "Rank 0 is now another process, where the script has not set `{name}` as it did for rank 0. "
    "Code that depends on it, such as saving the model, may run on no rank."
)


class TrainingStage(NamedTuple):
    run: Callable[[], None]
    is_leaders: bool = False
    """Rank 0 writes something in it, so it counts only once that rank has finished it."""
    is_long: bool = False
    saves: bool = False
    """The framework writes a checkpoint in it. Ours comes first, so that it is never the older."""
    is_thorough: bool = False
    """Its rollback covers large tensors and the weights, which a hook may swap."""


@dataclass
class TrainingProgress:
    todo: list[str]  # the stages that come before the next step
    seed: int
    random_states: list[bytes]  # at the epoch's start, by logical rank
    epoch: int = 0
    first_epoch: int = 0
    round: int = 0  # the next one of the epoch's data
    loaders_begun: int = 0  # since the epoch's sampler drew
    is_over: bool = False
    has_saved: bool = False  # the framework has written a checkpoint of its own
    results: dict[str, Any] = field(default_factory=dict)  # which one part leaves for a later one


class Training:
    """The base of each framework's. It is also the entry of `loop.state` that holds all else."""

    may_differ = True
    stages: Mapping[str, TrainingStage]
    source: BatchSource

    def __init__(self, seed: int, first_stages: list[str], random_state: bytes) -> None:
        self.size = job.logical_size()
        starts = job.gather((seed, random_state))
        states = [starts[rank % len(starts)][1] for rank in range(self.size)]
        self.progress = TrainingProgress(first_stages, starts[0][0], states)
        self.rank, self.world_size = 0, self.size
        self.most_ranks = self.size  # that a step has work for
        self.has_led = self._is_leader_at_start()
        self._leader_set_up: LeaderSetUp | None = None
        self._leaders_variables: rank_variables.RankVariables | None = None
        self._attempt: int | None = None
        self._epochs_opened: int | None = None  # the last one that this process's sampler has drawn
        self._checks_data = True
        self._row: tuple[int, dict[str, float]] | None = None

    def find_owners(self) -> AttributeOwners:
        raise NotImplementedError

    def train(self, step: Step) -> None:
        """Do one step. Nothing after its update may communicate."""
        raise NotImplementedError

    def plan(self) -> None:
        """No stage is left. Add more, unless a step comes next."""
        raise NotImplementedError

    def show_rank(self) -> None:
        """Tell the framework this process's rank."""
        raise NotImplementedError

    def begin_again(self, callback: Any) -> None:
        """Call the hooks with which training begins, on a callback of a new rank 0."""
        raise NotImplementedError

    def describe(self) -> dict[str, object]:
        """What must be the same in every process."""
        raise NotImplementedError

    def remember(self) -> Callable[[], None]:
        """Returns a function that rolls back what the owners' attributes do not cover."""
        return lambda: None

    def export_more(self) -> Any:
        return None

    def load_more(self, content: Any) -> None:
        pass

    def after_stage(self) -> None:
        """It has counted. This may raise for a lost rank."""

    def prepare(
        self, model: nn.Module, optimizer: Any, ddp: dict[str, Any] | None, **parts: Any
    ) -> None:
        """Make the loop.

        Args:
            model: The bare model.
            optimizer: Its optimizer.
            ddp: DDP's options, or None if the framework has sharded the model.
            **parts: Further objects with a `state_dict`.
        """
        options = _loop_options(model, ddp)
        job.take_over(self.size)
        parts = {name: part for name, part in parts.items() if part is not None}
        state = {**parts, "trainer": self}
        known = {name: state.pop(name, None) for name in ("scheduler", "scaler")}
        self.loop = StagedLoop(self.run_stages, model, optimizer, **known, state=state, **options)
        self.ranks = LogicalRanks(self.size, self.loop.replica)
        self._optimizer, self._parts = optimizer, {k: AttributeOwner(v) for k, v in parts.items()}
        self._shared = {id(each) for each in (*model.modules(), optimizer, *parts.values())}

    def run(self, steps_done: int, total_steps: int | None, shared: list[Any]) -> None:
        """Train to the end.

        Args:
            steps_done: By a checkpoint that the script resumes from.
            total_steps: For the panel.
            shared: Objects that the script's own refer to, and that are not theirs to send.
        """
        self.script = ScriptState(self._find_owners, {*self._shared, *map(id, shared)})
        self.refresh_owners()
        self._moving = MovingTensors(self._tensor_holders)
        owners = (self.script.owners.model, self.script.own_callbacks)
        self._variables = rank_variables.find(self.loop.script_frame, *owners)
        self.loop.position.step, self.loop.total_steps = steps_done, total_steps
        try:
            for step in self.loop.steps(_ENDLESS):
                self._try_step(step)
        finally:
            self.source.close()
            if not self.loop.is_sharded:  # which cannot run without the loop's groups
                self.loop.replica.unbind()
        if not self.progress.is_over:  # the others have gone on to a later training
            fake_group.begin_for_script(min(1, self.size - 1), self.size)

    def run_stages(self) -> None:
        if self._attempt != supervisor().status.attempt:
            self._begin_attempt()
        progress = self.progress
        while not progress.is_over:
            if not progress.todo:
                self.source.release(progress.round)
                self.plan()
            if not progress.todo:
                break
            self._run_stage(progress.todo[0])
        self.send_report()
        self.loop.position.stopped = progress.is_over
        # To redo a save after the loss of every node could overwrite a later training's files.
        if progress.is_over and progress.has_saved:
            self.loop.save_now()

    def save_beside_framework(self) -> None:
        self.progress.has_saved = True
        self.loop.save_now()

    def refresh_owners(self) -> None:
        self.script.refresh()
        self.ranks.owners = self.script.changed_by_steps(with_callbacks=True)

    def check_stream(self) -> None:
        """Before training: whether each process would read the same for a logical rank."""
        if isinstance(self.source, StreamSource) and not job.is_late():
            progress = self.progress
            if len(set(job.gather(self.source.probe(progress.epoch, progress.random_states)))) > 1:
                raise job.Unsupported("its streaming dataset gives each process other samples")

    def begin_epoch(self, epoch: int) -> None:
        progress = self.progress
        if epoch != progress.epoch:
            self._open_source()
            state = randomness.after_loaders(self.source.random_state_after, progress.loaders_begun)
            progress.random_states = [state] + [
                randomness.seeded_state(progress.seed, epoch, rank)
                if self.source.may_be_uneven
                else state
                for rank in range(1, self.size)
            ]
        progress.epoch, progress.round, progress.loaders_begun = epoch, 0, 0
        self._checks_data = True

    def replace_source(self, source: BatchSource) -> None:
        """With one whose sampler has drawn no epoch yet."""
        self.source.close()
        self.source, self._epochs_opened = source, self.progress.epoch - 1

    def rounds_available(self, most: int) -> int:
        """From the epoch's next round on. With streams that each rank reads, it communicates."""
        self._open_source()
        count = self.source.available(self.progress.round, most, self.ranks.hosted)
        return min(peers.gather(count)) if self.source.may_be_uneven else count

    def load(self, work: list[LogicalBatch], rounds: int, may_split: bool) -> list[Any]:
        """The batches of this work, which covers that many rounds from the epoch's next."""
        first = self.progress.round + rounds

        def places() -> Iterator[BatchPlace]:
            later = (self.ranks.share(n, rounds, may_split) for n in itertools.count(first, rounds))
            return (
                each.place for each in itertools.chain(work, itertools.chain.from_iterable(later))
            )

        self._open_source()
        return [self.source.take(each.place, places) for each in work]

    def note_data_loaded(self) -> None:
        replica = self.loop.replica
        replica.stopwatch.unhook()
        replica.stopwatch.loaded(replica.parameters)

    @contextlib.contextmanager
    def running(self, microbatch: LogicalBatch, is_last: bool, within_step: int) -> Iterator[None]:
        with self.ranks.running(microbatch, is_last):
            step = self.loop.position.step
            randomness.seed(self.progress.seed, step, within_step, microbatch.place.rank)
            yield

    def before_update(self) -> None:
        self.ranks.end_step()
        self._moving.before_update()

    def exchange(self, value: object) -> list[Any]:
        """After some microbatches: every process's value, and whatever the logical ranks share."""
        fingerprint = self.source.fingerprint(self.progress.round) if self._checks_data else ""
        with self.loop.replica.stopwatch.waiting():
            messages = peers.gather((value, self.ranks.outcome(), fingerprint))
        values, outcomes, fingerprints = zip(*messages, strict=True)
        if len(set(fingerprints) - {""}) > 1:
            raise ClusterError(
                f"The ranks do not read the same samples in epoch {self.progress.epoch}. Seed the "
                "sampler or the dataset, or pass elastic=False to run this as an ordinary script."
            )
        self._checks_data = False
        self.ranks.take_in(list(outcomes))
        randomness.seed(self.progress.seed, self.loop.position.step, self.progress.round)
        return list(values)

    def report(self, step: int, values: Mapping[str, Any]) -> None:
        """What is logged about one step goes out as one row, as far as it comes together."""
        if self._row and self._row[0] != step:
            self.send_report()
        self._row = (step, {**(self._row[1] if self._row else {}), **numbers_in(values)})

    def send_report(self) -> None:
        row, self._row = self._row, None
        if row and (to := reporter()):
            to.send(*row)

    def state_dict(self) -> dict[str, Any]:
        return {
            "set-up": {name: repr(value) for name, value in self.describe().items()},
            "attributes": self.script.export(),
            "leader": (self._leader_set_up, self._leaders_variables),
            "effects": vars(self.ranks.effects),
            "values": self.ranks.copy_of_values(),
            "more": self.export_more(),
        }

    def load_state_dict(self, content: dict[str, Any]) -> None:
        for name, value in self.describe().items():
            if repr(value) != content["set-up"][name]:
                raise ClusterError(
                    f"This rank's {name} is {value!r}, and the job's is {content['set-up'][name]}."
                )
        self.script.load(content["attributes"])
        if self.progress.epoch < (self._epochs_opened or 0):  # a sampler cannot go back
            self._restart()
        if content["leader"][0]:  # a first snapshot is older than that
            self._leader_set_up, self._leaders_variables = content["leader"]
        self.ranks.effects.merge(content["effects"])
        self.ranks.adopt(content["values"])
        self.load_more(content["more"])

    def _try_step(self, step: Step) -> None:
        # The rows that we report have the framework's own step numbers.
        with replaced(step, _send=do_nothing), step:
            undo = self._moving.begin_step(step.index)
            with self.rolled_back(undo, unless=lambda: step.committed):
                self.ranks.begin_step()
                self.train(step)
            hooks = self.progress.todo[0]
            if not self.stages[hooks].is_long:  # here they count as the step's time
                self._run_stage(hooks)

    def _tensor_holders(self) -> dict[attributes.Key, Any]:
        return {**self.script.tensor_holders(), ("model", "frozen weights"): self.ranks.frozen()}

    def _find_owners(self) -> AttributeOwners:
        owners = self.find_owners()
        owners.framework["progress"] = AttributeOwner(self.progress)
        return owners

    def _is_leader_at_start(self) -> bool:
        return job.scripts_rank() == 0 and not job.joins_others()

    def _open_source(self) -> None:
        progress, source = self.progress, self.source
        if source.epoch != progress.epoch:
            # A sampler may keep a generator of its own, which the earlier epochs have advanced.
            done = progress.first_epoch - 1 if self._epochs_opened is None else self._epochs_opened
            for epoch in itertools.chain(range(done + 1, progress.epoch), [progress.epoch]):
                source.open(epoch, progress.random_states)
            self._epochs_opened = progress.epoch
            source.release(progress.round - 1)

    def _begin_attempt(self) -> None:
        status = supervisor().status
        self.rank, self.world_size = status.rank, status.world_size
        self.show_rank()
        self.ranks.assign(self.rank, self.world_size)
        leaders = (self._leader_set_up, self._leaders_variables)
        if self.rank == 0 and self._leader_set_up is None:
            leaders = (self.script.set_up(), self._variables)
        own = (vars(self.ranks.effects), leaders if self.rank == 0 else None)
        effects, from_leader = zip(*peers.gather(own), strict=True)
        for each in effects:
            self.ranks.effects.merge(each)
        set_up, variables = from_leader[0]
        self._leader_set_up, self._leaders_variables = set_up, variables
        self._hear_from_leader()
        if self.rank == 0 and not self.has_led:
            if name := self._variables.first_unlike(variables):
                self._restart_for_leader(name)
            self.script.become_leader(set_up, self.begin_again)
        self.after_joining()
        self.has_led |= self.rank == 0
        if self.world_size > self.most_ranks:
            supervisor().warn(
                f"A step has work for {counted(self.most_ranks, 'rank')}, since the job keeps the "
                "batches of its first size. The others only stand by."
            )
        self._attempt, self._checks_data = status.attempt, True

    def _restart_for_leader(self, name: str) -> None:
        """Only a process that starts as rank 0 does all that the script does there."""
        self.loop.save_now()
        if job.is_in_cell() or not self.loop.finish_saving():
            supervisor().warn(_LACKS_LEADER.format(name=name))
            return
        supervisor().warn(_RESTARTS.format(name=name))
        self._restart()

    def _restart(self) -> None:
        supervisor().announce(must_restart=True)
        threading.Event().wait()

    def after_joining(self) -> None:
        """All ranks have the state and know their places. It may communicate."""

    def _run_stage(self, name: str) -> None:
        stage, position = self.stages[name], self.loop.position
        if stage.is_long:
            self.send_report()
        # Shards go back to a snapshot, which must not lie before an evaluation or another epoch.
        is_secured = stage.is_long or name == "begin_epoch"
        if is_secured:
            self.loop.secure()
        if stage.saves:
            self.save_beside_framework()
        with self.rolled_back(thorough=stage.is_thorough):
            del self.progress.todo[0]
            randomness.seed(self.progress.seed, position.step, name)
            stage.run()
            if stage.is_leaders and self.rank != 0:
                self._hear_from_leader()
        position.stage += 1
        is_yet_to_share = self.rank == 0 if stage.is_leaders else stage.is_long
        if is_yet_to_share:
            self._hear_from_leader()
        with self.loop.replica.stopwatch.waiting():
            self.after_stage()
        if is_secured:
            self.loop.secure()

    def _hear_from_leader(self) -> None:
        changes = peers.gather(self.script.changes_to_share() if self.rank == 0 else None)[0]
        self.script.take_leaders_changes(changes if self.rank else {})

    @contextlib.contextmanager
    def rolled_back(
        self,
        undo: Callable[[], None] = do_nothing,
        unless: Callable[[], bool] = lambda: False,
        thorough: bool = False,
    ) -> Iterator[None]:
        """An exception undoes what the block has done to the script's state."""
        values, snapshot = self.ranks.copy_of_values(), self.script.snapshot(thorough)
        roll_back, model = self.remember(), self.loop.replica.module
        weights, position = None, self.loop.position
        was_unsure = position.unsure
        if thorough and self.loop.is_sharded:
            position.unsure = True  # a snapshot has the weights
        elif thorough:
            weights = attributes.mapped(model.state_dict(), attributes.on_host)
        undo = self._moving.remember_listed() if thorough else undo
        schedulers = SavedAttributes(self._parts)  # a hook may change a learning rate
        groups = [(group, group.copy()) for group in self._optimizer.param_groups]
        try:
            yield
        except Exception:
            if not unless():
                if weights:
                    model.load_state_dict(weights)
                for group, before in groups:
                    group.update(before)
                undo()
                schedulers.restore()
                snapshot.restore()
                self.ranks.adopt(values)
                roll_back()
            raise
        position.unsure = was_unsure


def _loop_options(model: nn.Module, ddp: dict[str, Any] | None) -> dict[str, Any]:
    if ddp is not None:  # any rank may become rank 0, so all take its buffers
        return {"ddp": {name: value for name, value in ddp.items() if name != "broadcast_buffers"}}
    from clustersession.elastic.sharding import adoption  # slow to import

    return {"sharding": adoption.adopt(model, has_values=not job.is_late())}


def numbers_in(values: Mapping[str, Any]) -> dict[str, float]:
    """A framework may log text and tables too."""
    return {
        str(name): float(value)
        for name, value in values.items()
        if name != "step"
        and (value.numel() == 1 if torch.is_tensor(value) else isinstance(value, Real))
    }
