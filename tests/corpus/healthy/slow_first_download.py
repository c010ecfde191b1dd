"""Rank 0 fetches the data before the first step, and the others wait at a barrier."""

import time

import torch.distributed as dist
from kit import RANK, join, replica, step

join()
if RANK == 0:
    time.sleep(22)
dist.barrier()
step(*replica())
