"""Loads this rank's share of each step, in this process or in DataLoader workers."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from clustersession.elastic.schedule import Schedule, derive_seed

_Request = tuple[int, list[int]]  # the epoch's seed, and the samples


@dataclass
class _Shares(Dataset[Any]):
    dataset: Any
    collate: Callable[[list[Any]], Any] | None

    def __getitem__(self, request: _Request) -> Any:
        seed, indices = request
        if type(self.dataset) is TensorDataset and self.collate is None:
            rows = torch.tensor(indices)
            return [tensor[rows] for tensor in self.dataset.tensors]
        with _borrowed_generators() as reseed:
            if getattr(self.dataset, "__getitems__", None) and not hasattr(self.dataset, "indices"):
                reseed(derive_seed(seed, indices[0]))
                samples = self.dataset.__getitems__(indices)
            else:
                samples = []
                for index in indices:  # so that an augmentation is the same on any rank
                    reseed(derive_seed(seed, index))
                    samples.append(self.dataset[index])
            return (self.collate or default_collate)(samples)


class BatchLoader:
    """Reads ahead on the assumption that the ranks stay as they are, and starts over if not."""

    def __init__(
        self,
        dataset: Any,
        schedule: Schedule,
        steps: int,
        collate_fn: Callable[[list[Any]], Any] | None,
        options: dict[str, Any],
    ) -> None:
        self._schedule, self._steps = schedule, steps
        self._shares = _Shares(dataset, collate_fn)
        self._expected: tuple[int, int, int] | None = None
        self._batches: Iterator[Any] = iter(())
        self._loader: DataLoader[Any] | None = None
        if options:
            self._loader = DataLoader(
                self._shares,
                batch_size=None,
                sampler=_Replayable(self._requests),
                collate_fn=_unchanged,
                generator=torch.Generator(),  # the global one is the model's
                **{"persistent_workers": options.get("num_workers", 0) > 0, **options},
            )

    def batch(self, step: int, rank: int, world_size: int) -> Any:
        if self._expected != (step, rank, world_size):
            self._start = (step, rank, world_size)
            requests = map(self._shares.__getitem__, self._requests())
            self._batches = requests if self._loader is None else iter(self._loader)
        self._expected = (step + 1, rank, world_size)
        return next(self._batches)

    def close(self) -> None:
        """Lets the loader's workers end."""
        self._loader, self._batches = None, iter(())

    def _requests(self) -> Iterator[_Request]:
        schedule, (first, rank, world_size) = self._schedule, self._start
        for step in range(first, self._steps):
            # A rank with no share still has to run the step. It borrows a sample, at no weight.
            indices = schedule.share(step, rank, world_size) or schedule.share(step, 0, world_size)
            yield derive_seed(schedule.seed, "samples", schedule.epoch(step)), indices


@dataclass
class _Replayable:
    make: Callable[[], Iterator[_Request]]

    def __iter__(self) -> Iterator[_Request]:
        return self.make()


def _unchanged(batch: Any) -> Any:
    return batch


@contextlib.contextmanager
def _borrowed_generators() -> Iterator[Callable[[int], None]]:
    numpy_random = sys.modules.get("numpy.random")
    before = torch.get_rng_state(), random.getstate(), numpy_random and numpy_random.get_state()

    def reseed(seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        if numpy_random:
            numpy_random.seed(seed)

    try:
        yield reseed
    finally:
        torch.set_rng_state(before[0])
        random.setstate(before[1])
        if numpy_random:
            numpy_random.set_state(before[2])
