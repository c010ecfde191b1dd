r"""Rank 0 alone averages a metric, after the others have finished.

link: https://github.com/Lightning-AI/pytorch-lightning/issues/16417
kind: collective_timeout
rank: 0
says: called all_reduce at train.py:\d+, and ranks 1-2 finished
"""

import torch.distributed as dist
from kit import RANK, replica, step

model, optimizer = replica()
loss = step(model, optimizer).detach()
if RANK == 0:
    dist.all_reduce(loss)
