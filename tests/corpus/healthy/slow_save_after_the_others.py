"""The others have finished, and rank 0 still writes to slow storage."""

import time

import torch.distributed as dist
from kit import RANK, replica, step

step(*replica())
dist.destroy_process_group()
time.sleep(22 if RANK == 0 else 0)
