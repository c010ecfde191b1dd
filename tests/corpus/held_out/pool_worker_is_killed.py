"""A worker of a preprocessing pool is killed, and `map` waits for ever.

link: https://github.com/huggingface/datasets/pull/5976
kind: hang
rank: 1
says: SIGKILL
"""

import multiprocessing
import os
import signal

import torch.distributed as dist
from kit import RANK, join


def tokenize(index):
    if RANK == 1 and index == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return index


join()
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map(tokenize, range(4))
dist.barrier()
