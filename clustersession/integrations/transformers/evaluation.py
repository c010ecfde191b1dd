"""Evaluation on the batches of the job's first size, so that no metric depends on the size."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from accelerate.utils import find_batch_size, recursively_apply

from clustersession.integrations import fake_group, job, randomness
from clustersession.integrations.batch_sources import BatchPlace, IndexedSource, StreamSource
from clustersession.integrations.patching import replaced
from clustersession.integrations.transformers import data, rank_info, sft, tokens, training


class _EvaluationBatch(NamedTuple):
    """What this process does in one iteration of Trainer's loop."""

    place: BatchPlace
    batch: Any
    counts: bool
    losses_kept: int | None = None  # of what is gathered; the rest is padding
    rows_kept: int | None = None


def evaluation_loop(
    original: Callable[..., Any], trainer: Any, dataloader: Any, *args: Any, **keywords: Any
) -> Any:
    size, source = job.first_size(), data.original_of(dataloader)
    if not (job.is_wanted() and size and getattr(source, "batch_size", None)):
        return original(trainer, dataloader, *args, **keywords)
    training.note_loader_begun(trainer)
    if trainer.is_fsdp_enabled and not (trainer.accelerator._models or trainer.args.torch_compile):
        # Trainer would do it below, where a rank that evaluates alone would keep the model whole.
        trainer.model = trainer.model_wrapped = trainer.accelerator.prepare(trainer.model)
    loader = _EvaluationLoader(trainer, dataloader, size)
    with randomness.kept(), loader.in_place():
        output = original(trainer, loader, *args, **keywords)
        loader.record_metrics()
    trainer.callback_handler.eval_dataloader = dataloader
    return output


class _EvaluationLoader:
    """It stands in for the DataLoader. Trainer's own loop gathers and computes the metrics."""

    remainder = 0  # Accelerate is to drop no padding by itself

    def __init__(self, trainer: Any, loader: Any, size: int) -> None:
        self._trainer, self._loader, self._size = trainer, loader, size
        self._source = data.source_for(loader, size, (trainer.args.seed, trainer.state.global_step))
        self._source.open(0, [randomness.capture()] * size)
        self._rank, self._world_size = job.rank_and_size()
        # Trainer can only gather batches of one length, and these may have a short one.
        is_ragged = size == 1 or isinstance(self._source, StreamSource)
        self._is_alone = job.is_alone() or (is_ragged and self._world_size != size)
        if self._is_alone:
            self._rank, self._world_size = 0, 1
        self._labels: dict[BatchPlace, float | None] = {}
        self._metrics: dict[BatchPlace, sft.BatchMetrics] = {}
        self._turn: _EvaluationBatch | None = None
        self._awaits_loss = self.end_of_dataloader = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        if isinstance(self._source, StreamSource):
            raise TypeError("A stream has no length.")
        return math.ceil(self._real_batches() / self._world_size)

    def __iter__(self) -> Iterator[Any]:
        is_stream, state = isinstance(self._source, StreamSource), self._loader.gradient_state
        state._add_dataloader(self)
        try:
            for turn in self._stream_turns() if is_stream else self._indexed_turns():
                self._turn = turn
                yield self._trainer._prepare_input(turn.batch)
        finally:
            state._remove_dataloader(self)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        trainer = self._trainer
        self._predict, self._gather = trainer.prediction_step, trainer.gather_function
        with contextlib.ExitStack() as stack:
            stack.callback(self._source.close)
            stack.enter_context(
                replaced(trainer, prediction_step=self._step, gather_function=self._gather_real)
            )
            if self._is_alone:
                stack.enter_context(fake_group.alone())
                stack.enter_context(rank_info.alone())
            yield

    def record_metrics(self) -> None:
        if sft.is_sft(self._trainer):
            metrics = {k: v for part in job.gather(self._metrics) for k, v in part.items()}
            for _, places in itertools.groupby(sorted(metrics), lambda place: place.round):
                sft.add_round(self._trainer, "eval", [metrics[place] for place in places])

    def _real_batches(self) -> int:
        return len(data.original_of(self._loader))

    def _indexed_turns(self) -> Iterator[_EvaluationBatch]:
        assert isinstance(self._source, IndexedSource)
        source, world_size = data.original_of(self._loader), self._world_size
        rounds = self._source.available(0, 1 << 60, [0])
        places = [
            BatchPlace(number, rank) for number in range(rounds) for rank in range(self._size)
        ]
        samples = len(source.sampler)
        real = min(len(places), self._real_batches())
        if world_size != self._size:
            self._count_labels(places[self._rank :: world_size])
        numbers = range(self._rank, math.ceil(real / world_size) * world_size, world_size)
        own = [places[min(number, len(places) - 1)] for number in numbers]
        for number, place in zip(numbers, own, strict=True):
            first = number - self._rank
            self.end_of_dataloader = first + world_size >= real
            kept = min(samples, real * source.batch_size) - first * source.batch_size
            yield _EvaluationBatch(
                place, self._source.take(place, lambda: own), number < real, kept, kept
            )

    def _count_labels(self, places: list[BatchPlace]) -> None:
        """A batch's loss is divided by the labels of its whole round."""
        counts = {}
        for place in places:
            counts[place] = tokens.count_labels(
                self._trainer, self._source.take(place, lambda: places)
            )
            if counts[place] is None:
                break
        self._labels = {
            place: count for part in job.gather(counts) for place, count in part.items()
        }

    def _stream_turns(self) -> Iterator[_EvaluationBatch]:
        source, batch_size = self._source, self._trainer.args.eval_batch_size
        assert isinstance(source, StreamSource)
        ranks = range(self._size) if self._is_alone else [self._rank]
        for number in itertools.count():
            source.release(number)
            left = source.available(number, 2, ranks)
            if not (left := min(job.gather(left)) if source.may_be_uneven else left):
                return
            batches = {rank: source.take(BatchPlace(number, rank), list) for rank in ranks}
            samples = self._real_samples(source, number) if left == 1 else None
            for rank, batch in batches.items() if self._is_alone else ():
                self._labels[BatchPlace(number, rank)] = tokens.count_labels(self._trainer, batch)
            for before, (rank, batch) in enumerate(batches.items()):
                self.end_of_dataloader = left == 1 and before == len(batches) - 1
                turn = _EvaluationBatch(BatchPlace(number, rank), batch, True)
                if samples is not None:
                    turn = turn._replace(
                        losses_kept=max(0, samples - before * batch_size),
                        rows_kept=max(0, samples - before * find_batch_size(batch)),
                    )
                yield turn

    def _real_samples(self, source: StreamSource, last_round: int) -> int | None:
        if not source.may_be_uneven:
            return int(source.whole_round(last_round).samples)
        source = data.original_of(self._loader)
        if not hasattr(source.dataset, "__len__") or source.drop_last:
            return None
        return len(source.dataset) % (source.batch_size * self._size) or None

    def _step(self, *args: Any, **keywords: Any) -> Any:
        trainer, turn = self._trainer, self._turn
        assert turn is not None
        with contextlib.ExitStack() as stack:
            if self._world_size != self._size or self._is_alone:
                count = tokens.as_items_in_batch(trainer, self._labels_for(turn.place))
                stack.enter_context(replaced(trainer, _get_num_items_in_batch=lambda *_: count))
            shown = turn.place.rank or int(job.scripts_rank() > 0)
            stack.enter_context(rank_info.as_logical_rank(trainer.accelerator, shown, self._size))
            metrics = stack.enter_context(sft.collecting(trainer))
            randomness.seed(self._source.seed, "evaluation", *turn.place)
            loss, *rest = self._predict(*args, **keywords)
        if metrics and turn.counts:
            self._metrics[turn.place] = metrics
        self._awaits_loss = loss is not None
        return loss, *rest

    def _labels_for(self, place: BatchPlace) -> float | None:
        ranks = (
            range(self._size) if self._trainer.args.average_tokens_across_devices else [place.rank]
        )
        counts = [self._labels.get(BatchPlace(place.round, rank)) for rank in ranks]
        return None if None in counts else sum(filter(None, counts))

    def _gather_real(self, value: Any) -> Any:
        assert self._turn is not None
        kept = self._turn.losses_kept if self._awaits_loss else self._turn.rows_kept
        self._awaits_loss, gathered = False, self._gather(value)
        if isinstance(gathered, list) and self._trainer.args.eval_use_gather_object:
            return gathered[:kept]
        return recursively_apply(lambda tensor: tensor[:kept], gathered)
