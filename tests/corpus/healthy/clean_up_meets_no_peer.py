"""Rank 0 outlives the others, and its last barrier may fail."""

import torch.distributed as dist
from kit import RANK, replica, step

step(*replica())
if RANK == 0:
    try:
        dist.barrier()
    except Exception as error:
        print("the others have left:", error)
