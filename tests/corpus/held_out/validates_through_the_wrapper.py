"""Rank 0 alone validates through DDP, which broadcasts BatchNorm's buffers.

link: https://github.com/pytorch/pytorch/issues/48988
kind: hang
rank: 0
says: broadcast
"""

import torch
import torch.distributed as dist
from kit import RANK, replica, step

model, optimizer = replica(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)))
for _ in range(3):
    step(model, optimizer, torch.randn(2, 4))
if RANK == 0:
    with torch.no_grad():
        model.eval()(torch.ones(2, 4))
dist.barrier()
