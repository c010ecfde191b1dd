"""A rank loads the checkpoint that rank 0 is still writing.

link: https://github.com/fastai/fastai/pull/2393
kind: exception
rank: 2
says: RuntimeError|OSError
"""

import os

import torch
import torch.distributed as dist
from kit import RANK, replica, step

model, optimizer = replica()
if RANK == 0:
    torch.save(model.state_dict(), "best.pt")
    os.truncate("best.pt", 700)
dist.barrier()
if RANK == 2:
    torch.load("best.pt")
step(model, optimizer)
