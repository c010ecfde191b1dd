"""An exception waits for ever in the clean-up's barrier, and is never printed.

link: https://github.com/pytorch/torchtitan/pull/1342
kind: hang
rank: 1
says: handles .*shapes cannot be multiplied
"""

import torch
import torch.distributed as dist
from kit import RANK, replica, step

model, optimizer = replica()
try:
    for index in range(6):
        step(model, optimizer, torch.ones(2, 5 if RANK == 1 and index == 3 else 4))
finally:
    dist.barrier()
