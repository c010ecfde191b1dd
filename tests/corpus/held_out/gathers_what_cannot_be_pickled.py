"""One rank's results hold a lock, so its `all_gather_object` fails before it sends.

link: https://github.com/NVIDIA/TensorRT-LLM/pull/7507
kind: exception
rank: 1
says: cannot pickle
"""

import threading

import torch.distributed as dist
from kit import RANK, join

join()
dist.all_gather_object([None] * 3, {"score": threading.Lock() if RANK == 1 else 0.5})
