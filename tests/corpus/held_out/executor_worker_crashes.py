"""A worker of an executor crashes in native code, and the pool is broken.

link: https://github.com/python/cpython/issues/82265
kind: segfault
rank: 0
"""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch.distributed as dist
from kit import RANK, join

join()
with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
    pool.submit(ctypes.string_at if RANK == 0 else abs, 0).result()
dist.barrier()
