"""Rank 0 keeps every batch of a loader's worker, and each holds a descriptor.

link: https://github.com/pytorch/pytorch/issues/11201
kind: open_files
rank: 0
"""

import resource

import torch.distributed as dist
from kit import RANK, Rows, join
from torch.utils.data import DataLoader

join()
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
if RANK == 0:
    kept = list(DataLoader(Rows(size=200), num_workers=1))
dist.barrier()
