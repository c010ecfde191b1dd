"""One rank skips a batch that ran out of memory, in silence, and so runs out of steps first.

link: https://github.com/pytorch/pytorch/issues/44353
kind: collective_timeout
rank: 1
says: caught RuntimeError: .*allocate
"""

import torch
from kit import RANK, replica, step

model, optimizer = replica()
for index in range(8):
    try:
        step(model, optimizer, torch.ones(2**50 if RANK == 1 and index == 4 else 2, 4))
    except RuntimeError:
        optimizer.zero_grad()
