"""One rank skips a batch with nothing to learn from, and meets the epoch's barrier too soon.

link: https://github.com/NVIDIA-NeMo/Automodel/pull/2468
kind: hang
rank: 2
says: barrier on rank 2.*caught NoAnchorsError
"""

import torch
import torch.distributed as dist
from kit import RANK, replica, step


class NoAnchorsError(Exception):
    pass


def anchors(index):
    if RANK == 2 and index == 4:
        raise NoAnchorsError
    return torch.ones(2, 4)


model, optimizer = replica()
for index in range(8):
    try:
        step(model, optimizer, anchors(index))
    except NoAnchorsError:
        continue
dist.barrier()
