"""The batches that each logical rank would load under torchrun, for whichever process runs it.

A round is one batch of every logical rank, so a batch is known by its round and its rank.
"""

import copy
import functools
import hashlib
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, SequentialSampler

from clustersession.elastic.loading import start_worker
from clustersession.integrations import attributes, fake_group, randomness
from clustersession.integrations.attributes import AttributeOwner, SavedAttributes
from clustersession.integrations.job import Unsupported
from clustersession.integrations.patching import replaced

Order = Callable[[int], Sequence[Any]]  # a logical rank's batches, as indices


class BatchPlace(NamedTuple):
    round: int
    rank: int


class BatchSource:
    """One epoch at a time. It may be read from any round on, but only forwards."""

    may_be_uneven = False
    """Whether logical ranks can have different numbers of batches."""

    def __init__(self, size: int, seed: object) -> None:
        self.size, self.seed = size, seed
        self.epoch: int | None = None
        self.random_state_after = b""  # what the sampler has left of the first in `random_states`

    def open(self, epoch: int, random_states: Sequence[bytes]) -> None:
        """`random_states` are the global generators at the epoch's start, by logical rank."""
        raise NotImplementedError

    def available(self, first: int, most: int, ranks: Iterable[int]) -> int:
        """How many rounds these ranks have, from the first on."""
        raise NotImplementedError

    def take(self, place: BatchPlace, later: Callable[[], Iterable[BatchPlace]]) -> Any:
        """`later` tells which places will probably be taken from this one on, for prefetching."""
        raise NotImplementedError

    def fingerprint(self, round: int) -> str:
        """Equal in all processes that would give the same batches."""
        return ""

    def release(self, round: int) -> None:
        """The rounds before this one will not be taken again."""

    def close(self) -> None:
        self.epoch = None


class IndexedSource(BatchSource):
    """For a map-style dataset. A process loads only the batches that it takes."""

    def __init__(
        self, loader: DataLoader[Any], order_of: Callable[[int], Order], size: int, seed: object
    ) -> None:
        super().__init__(size, seed)
        self._loader, self._order_of = loader, order_of
        self._order: Order = lambda _: ()
        self._batches: Iterator[tuple[BatchPlace, Any]] = iter(())

    def open(self, epoch: int, random_states: Sequence[bytes]) -> None:
        with randomness.using(random_states[0]):
            self._order = functools.cache(self._order_of(epoch))
            self.random_state_after = randomness.capture()
        self.epoch, self._batches = epoch, iter(())

    def available(self, first: int, most: int, ranks: Iterable[int]) -> int:
        return max(0, min(most, len(self._order(0)) - first))

    def take(self, place: BatchPlace, later: Callable[[], Iterable[BatchPlace]]) -> Any:
        loaded, batch = next(self._batches, (None, None))
        if loaded is None or tuple(loaded) != place:
            self._batches = self._load(itertools.chain([place], _after(place, later())))
            _, batch = next(self._batches)
        return batch

    def fingerprint(self, round: int) -> str:
        return digest(self._order(0)[round : round + 8])

    def close(self) -> None:
        self.epoch, self._batches = None, iter(())

    def _load(self, places: Iterable[BatchPlace]) -> Iterator[tuple[BatchPlace, Any]]:
        loader, order = self._loader, self._order
        requests = (
            (place, order(place.rank)[place.round])
            for place in itertools.takewhile(lambda p: p.round < len(order(p.rank)), places)
        )
        batches = _SeededBatches(loader, (self.seed, "data", self.epoch))
        if not loader.num_workers and not (loader.pin_memory and torch.cuda.is_available()):
            return map(batches.__getitem__, requests)
        options = ("num_workers", "pin_memory", "timeout", "prefetch_factor")
        return iter(
            DataLoader(
                batches,
                batch_size=None,
                sampler=requests,
                collate_fn=_unchanged,
                worker_init_fn=functools.partial(start_worker, loader.worker_init_fn),
                generator=torch.Generator(),
                multiprocessing_context=loader.multiprocessing_context,
                **{name: getattr(loader, name) for name in options},
            )
        )


class StreamSource(BatchSource):
    """For data that can only be read in order. Getting to a round means reading up to it.

    Args:
        dataset: What the streams come from.
        read: Gives the stream of an epoch and a logical rank.
        is_shared: There is one stream only, whose items hold a batch for every logical rank.
    """

    def __init__(
        self,
        dataset: Any,
        read: Callable[[int, int], Iterable[Any]],
        is_shared: bool,
        size: int,
        seed: object,
    ) -> None:
        super().__init__(size, seed)
        self.may_be_uneven = not is_shared
        self._dataset, self._read, self._is_shared = dataset, read, is_shared
        self._readers: dict[int, _Reader] = {}
        self._random_states: Sequence[bytes] = ()
        self._floor = 0

    def open(self, epoch: int, random_states: Sequence[bytes]) -> None:
        self.epoch, self._readers, self._floor = epoch, {}, 0
        self._random_states = random_states
        self.random_state_after = randomness.seeded_state(self.seed, "after epoch", epoch)

    def available(self, first: int, most: int, ranks: Iterable[int]) -> int:
        return min(self._reader(rank).count(first, most, self._floor) for rank in ranks)

    def take(self, place: BatchPlace, later: Callable[[], Iterable[BatchPlace]]) -> Any:
        if place.round < self._floor:  # a snapshot's last batch, whose hooks have yet to run
            self.release(place.round)
        reader = self._reader(place.rank)
        reader.count(place.round, 1, self._floor)
        item = reader.items[place.round]
        # A step may change its batch, and may be done again.
        return copy.deepcopy(item[place.rank] if self._is_shared else item)

    def fingerprint(self, round: int) -> str:
        if self._is_shared and self.available(round, 1, [0]):
            return digest(self.whole_round(round))
        return ""

    def whole_round(self, round: int) -> Any:
        """Of a shared stream."""
        return self._reader(0).items[round]

    def release(self, round: int) -> None:
        if round < self._floor:  # a sharded model has gone back to a snapshot
            self._readers = {}
        self._floor = round
        for reader in self._readers.values():
            reader.items = {n: item for n, item in reader.items.items() if n >= round}

    def close(self) -> None:
        self.epoch, self._readers = None, {}

    def probe(self, epoch: int, random_states: Sequence[bytes]) -> str:
        """A fingerprint of how logical rank 0's stream begins in this process."""
        held = (self._dataset, *getattr(self._dataset, "__dict__", {}).values())
        if any(isinstance(each, Iterator) for each in held):
            raise Unsupported("its streaming dataset can be read only once")
        is_own = attributes.is_scripts_own(type(self._dataset))
        before = SavedAttributes({"dataset": AttributeOwner(self._dataset)} if is_own else {})
        self.open(epoch, random_states)
        fingerprint = digest(self.whole_round(0)) if self.available(0, 1, [0]) else ""
        if before.changed():
            before.restore()
            raise Unsupported("its streaming dataset changes as it is read")
        return fingerprint

    def _reader(self, rank: int) -> "_Reader":
        rank = 0 if self._is_shared else rank
        if rank not in self._readers:
            assert self.epoch is not None
            stream = functools.partial(self._read, self.epoch, rank)
            self._readers[rank] = _Reader(stream, rank, self.size, self._random_states[rank])
        return self._readers[rank]


class _Reader:
    """One stream, read with random generators of its own, and as the rank that it belongs to."""

    def __init__(
        self, stream: Callable[[], Iterable[Any]], rank: int, size: int, random_state: bytes
    ) -> None:
        self.items: dict[int, Any] = {}
        self._stream, self._rank_and_size, self._random_state = stream, (rank, size), random_state
        self._iterator: Iterator[Any] | None = None
        self._read, self._has_ended = 0, False

    def count(self, first: int, most: int, floor: int) -> int:
        if self._read < first + most and not self._has_ended:
            with randomness.using(self._random_state), fake_group.as_rank(*self._rank_and_size):
                if self._iterator is None:
                    self._iterator = iter(self._stream())
                for item in itertools.islice(self._iterator, first + most - self._read):
                    if self._read >= floor:
                        self.items[self._read] = item
                    self._read += 1
                self._random_state = randomness.capture()
            self._has_ended = self._read < first + most
        return max(0, min(most, self._read - first))


class _SeededBatches(Dataset[Any]):
    """Loads a batch with a seed of its own, so that augmentation is the same in any process."""

    def __init__(self, loader: DataLoader[Any], seed: tuple[object, ...]) -> None:
        vars(self).update(samples=loader.dataset, _collate=loader.collate_fn, _seed=seed)
        vars(self).update(_is_batched=loader.batch_sampler is not None)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.samples, name, value)

    def __len__(self) -> int:
        return len(self.samples)

    def __getattr__(self, name: str) -> Any:
        """A `worker_init_fn` takes this for the script's dataset."""
        if name.startswith("__") or "samples" not in vars(self):
            raise AttributeError(name)
        return getattr(self.samples, name)

    def __getitem__(self, request: tuple[BatchPlace, Any]) -> tuple[BatchPlace, Any]:
        place, indices = request
        randomness.seed(*self._seed, *place)
        if not self._is_batched:
            return place, self._collate(self.samples[indices])
        if many := getattr(self.samples, "__getitems__", None):
            return place, self._collate(many(indices))
        return place, self._collate([self.samples[index] for index in indices])


def distributed_order(loader: DataLoader[Any], size: int) -> Callable[[int | None], Order]:
    """For a loader that gives each rank its part through a DistributedSampler, or all of it."""
    batcher: Any = loader.batch_sampler
    sampler: Any = loader.sampler if batcher is None else getattr(batcher, "sampler", batcher)
    is_distributed = isinstance(sampler, DistributedSampler)
    is_divided = is_distributed and sampler.num_replicas == size
    if size > 1 and not is_divided and type(sampler) is not SequentialSampler:
        raise Unsupported("a DataLoader divides its samples among the ranks in a way of its own")

    def batches_of(rank: int) -> list[Any]:
        with replaced(sampler, **({"rank": rank} if is_distributed else {})):
            return list(sampler if batcher is None else batcher)

    def order_of(epoch: int | None) -> Order:
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        if type(sampler) is DistributedSampler and type(batcher) is torch.utils.data.BatchSampler:
            return batches_of  # it draws nothing from any generator that lasts
        return _all_orders(sampler, batches_of, size)

    return order_of


def _all_orders(sampler: Any, batches_of: Callable[[int], list[Any]], size: int) -> Order:
    """Each rank has a copy of the sampler, so all begin the epoch with the same generators."""
    inner = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
    generator = getattr(inner, "generator", None)
    own_state, orders = generator and generator.get_state(), []
    global_state = randomness.capture()
    for rank in reversed(range(size)):
        randomness.restore(global_state)
        if generator:
            generator.set_state(own_state)
        orders.append(batches_of(rank))
    return orders[::-1].__getitem__


def draw_loader_seed(loader: DataLoader[Any]) -> None:
    """As a DataLoader does before its sampler draws."""
    torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)


def for_rank(loader: DataLoader[Any], rank: int, size: int) -> DataLoader[Any]:
    """A streaming loader as that rank would have built it."""
    loader, dataset = copy.copy(loader), loader.dataset
    changes: dict[str, Any] = {"_iterator": None, "persistent_workers": False}
    seeder = loader.worker_init_fn
    if isinstance(seeder, functools.partial) and "rank" in seeder.keywords:
        seeder = functools.partial(seeder, rank=rank)
    changes["worker_init_fn"] = functools.partial(start_worker, seeder)
    split = getattr(dataset, "_distributed", None)  # by datasets' split_dataset_by_node
    if getattr(split, "world_size", None) == size:
        changes["dataset"] = dataset = copy.copy(dataset)
        vars(dataset)["_distributed"] = split = copy.copy(split)
        vars(split)["rank"] = rank
    vars(loader).update(changes)
    return loader


def digest(value: Any) -> str:
    return hashlib.blake2b(pickle.dumps(_as_text(value)), digest_size=8).hexdigest()


def _as_text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data.hex()
    if isinstance(value, Mapping):
        return repr([(key, _as_text(value[key])) for key in sorted(value, key=str)])
    if isinstance(value, list | tuple):
        return repr([_as_text(item) for item in value])
    if hasattr(value, "tobytes"):
        return str(value.tobytes().hex())
    return repr(value) if isinstance(value, int | float | str) else type(value).__name__


def _after(place: BatchPlace, places: Iterable[BatchPlace]) -> Iterator[BatchPlace]:
    rest = itertools.dropwhile(lambda each: each != place and each.round <= place.round, places)
    return (each for each in rest if each != place)


def _unchanged(value: Any) -> Any:
    return value
