"""Which samples make up each step. This depends on the seed and the step, and on nothing else."""

import functools
import hashlib
import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Schedule:
    samples: int  # in an epoch
    batch_size: int
    seed: int
    shuffle: bool = False
    drop_last: bool = False

    @property
    def steps_per_epoch(self) -> int:
        if self.drop_last:
            return self.samples // self.batch_size
        return math.ceil(self.samples / self.batch_size)

    def epoch(self, step: int) -> int:
        return step // self.steps_per_epoch

    def size(self, step: int) -> int:
        """Of the global batch, which is short at the end of an epoch."""
        return min(self.batch_size, self.samples - step % self.steps_per_epoch * self.batch_size)

    def share(self, step: int, rank: int, world_size: int) -> list[int]:
        """Shares differ by one sample at most. Low ranks get more, so rank 0's is never empty."""
        each, larger = divmod(self.size(step), world_size)
        first = step % self.steps_per_epoch * self.batch_size + rank * each + min(rank, larger)
        last = first + each + (rank < larger)
        if not self.shuffle:
            return list(range(first, last))
        return _order(self.samples, derive_seed(self.seed, "epoch", self.epoch(step)))[
            first:last
        ].tolist()


def derive_seed(*parts: object) -> int:
    """32 bits, which every library accepts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "big")


@functools.lru_cache(maxsize=2)  # a loader reads ahead into the next epoch
def _order(samples: int, seed: int) -> torch.Tensor:
    return torch.randperm(samples, generator=torch.Generator().manual_seed(seed), device="cpu")
