"""Validation and testing on the batches of the job's first size.

At that size each process takes its rank's. At any other, each takes all of them by itself, since
a script's own gathering of results needs equal parts.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from clustersession.elastic.supervision import supervisor
from clustersession.integrations import attributes, fake_group, job, randomness, script_state
from clustersession.integrations.attributes import SavedAttributes
from clustersession.integrations.batch_sources import BatchPlace, BatchSource
from clustersession.integrations.lightning import data, rank_info
from clustersession.integrations.patching import do_nothing, replaced

_UNSYNCED = (
    "`{name}` is logged without sync_dist from what the validation steps have kept. On {size} "
    "ranks it covers rank 0's batches, and on any other number it covers all of them."
)


def run(original: Callable[[Any], Any], loop: Any) -> Any:
    size = job.first_size()
    if not (job.is_wanted() and loop.trainer.world_size == size) or loop.trainer.sanity_checking:
        return original(loop)
    loop.setup_data()
    if loop.skip:
        return original(loop)
    try:
        evaluation = _EvaluationRun(loop, size)
    except job.Unsupported:  # of a test; a fit has checked its validation before it began
        return original(loop)
    with randomness.kept(), evaluation.in_place():
        return original(loop)


class _LoaderStandIn:
    """It stands in for one DataLoader, and yields one logical rank's batches."""

    def __init__(self, loader: Any, source: BatchSource, ranks: list[int]) -> None:
        self._loader, self._source, self._ranks = loader, source, ranks

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for number in itertools.count():
            self._source.release(number - 1)
            if not self.has(BatchPlace(number, self._ranks[0])):
                return
            yield self.take(BatchPlace(number, self._ranks[0]))

    def has(self, place: BatchPlace) -> bool:
        return bool(self._source.available(place.round, 1, [place.rank]))

    def take(self, place: BatchPlace) -> Any:
        rounds = itertools.count(place.round)
        return self._source.take(
            place, lambda: (BatchPlace(n, r) for n in rounds for r in self._ranks)
        )


class _EvaluationRun:
    def __init__(self, loop: Any, size: int) -> None:
        self._loop, self._trainer, self._size = loop, loop.trainer, size
        rank, world_size = job.rank_and_size()
        self._is_alone = world_size != size or job.is_alone()
        self._ranks = list(range(size)) if self._is_alone else [rank]
        self._seed = ("evaluation", self._trainer.global_step)
        self._sources = data.evaluation_sources(loop, size, self._seed)
        self._batches = [
            _LoaderStandIn(loader, source, self._ranks)
            for loader, source in zip(loop._combined_loader.flattened, self._sources, strict=True)
        ]
        self._step, self._reset = loop._evaluation_step, loop.reset
        self._log, self._end = loop._results.log, self._trainer._logger_connector.on_epoch_end
        self._before_steps: SavedAttributes | None = None
        self._has_kept = self._has_gathered = False

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        trainer = self._trainer
        modes = [(module, module.training) for module in trainer.lightning_module.modules()]
        states = [randomness.seeded_state(self._seed, rank) for rank in range(self._size)]
        with contextlib.ExitStack() as stack:
            for source in self._sources:
                stack.callback(source.close)
                source.open(trainer.current_epoch, states)
            stack.enter_context(
                replaced(self._loop, _evaluation_step=self._run_round, reset=self._begin)
            )
            stack.enter_context(replaced(trainer._logger_connector, on_epoch_end=self._agree))
            if self._is_alone:
                stack.enter_context(fake_group.alone())
                stack.enter_context(replaced(trainer.strategy, all_gather=self._all_gather))
            try:
                yield
            except Exception:
                for module, training in modes:
                    module.training = training
                raise

    def _begin(self) -> None:
        with replaced(self._loop._combined_loader, _flattened=self._batches):
            self._reset()

    def _run_round(self, batch: Any, number: int, loader: int, iterator: Any) -> None:
        loop, batches = self._loop, self._batches[loader]
        if self._is_alone and self._before_steps is None:
            self._before_steps = _own_attributes(self._trainer.lightning_module)
        randomness.seed(self._seed, loader, number, self._ranks[0])
        self._step(batch, number, loader, iterator)
        for rank in self._ranks[1:]:
            if not batches.has(BatchPlace(number, rank)):
                continue
            other = batches.take(BatchPlace(number, rank))
            randomness.seed(self._seed, loader, number, rank)
            with (
                rank_info.as_logical_rank(rank),
                replaced(loop._results, log=self._log_if_synced),
                replaced(self._trainer._logger_connector, update_eval_step_metrics=do_nothing),
                replaced(
                    loop,
                    batch_progress=copy.deepcopy(loop.batch_progress),
                    _seen_batches_per_dataloader=copy.copy(loop._seen_batches_per_dataloader),
                ),
            ):
                self._step(other, number, loader, iterator)
        if self._before_steps and number == 0:
            self._has_kept |= bool(self._before_steps.changed())

    def _log_if_synced(self, hook: str, name: str, value: Any, **options: Any) -> None:
        if not torch.is_tensor(value) or (options["sync_dist"] and not options["rank_zero_only"]):
            self._log(hook, name, value, **options)

    def _all_gather(self, tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        self._has_gathered = True
        is_single = type(self._trainer.strategy).__name__ == "SingleDeviceStrategy"
        return tensor if is_single else tensor[None]

    def _agree(self) -> None:
        """What is not synced is logical rank 0's on every rank, so that any can become rank 0."""
        results = self._loop._results
        results.metrics(on_step=False)
        own = {
            key: entry
            for key, entry in results.valid_items()
            if entry.is_tensor and entry._computed is not None and not entry.meta.sync.should
        }
        if not self._is_alone:
            values = job.gather({key: entry._computed.cpu() for key, entry in own.items()})[0]
            for key in own.keys() & values.keys():
                own[key]._computed = values[key].to(own[key]._computed.device)
        elif self._size > 1 and self._has_kept and not self._has_gathered:
            self._warn_of([e.meta.name for e in own.values() if e.meta.fx.endswith("epoch_end")])
        self._end()

    def _warn_of(self, names: list[str]) -> None:
        modules = self._trainer.lightning_module.modules()
        if names and not any(map(is_metric, modules)):
            message = _UNSYNCED.format(name=names[0], size=self._size)
            if supervisor().status.warning != message:
                supervisor().warn(message)


def is_metric(module: Any) -> bool:
    return any(kind.__module__ == "torchmetrics.metric" for kind in type(module).__mro__)


def _own_attributes(module: Any) -> SavedAttributes:
    owners = script_state.AttributeOwners()
    script_state.add_modules(owners, [("", module)], stock_attributes(module))
    return SavedAttributes(owners.model)


def stock_attributes(module: Any) -> set[str]:
    """Those that Lightning itself keeps in a LightningModule."""
    base = next(kind for kind in type(module).__mro__ if kind.__name__ == "LightningModule")
    own = vars(base()).keys() - attributes.MODULE_INTERNALS - {"training"}
    return {*own, "_hparams", "_hparams_initial", "_hparams_name"}
