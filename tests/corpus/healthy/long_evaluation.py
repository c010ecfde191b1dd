"""Rank 0 evaluates in silence for longer than a hang takes to be reported."""

import time

import torch
import torch.distributed as dist
from kit import RANK, replica, step

model, optimizer = replica()
for _ in range(4):
    step(model, optimizer)
until = time.monotonic() + 22
while RANK == 0 and time.monotonic() < until:
    for _ in range(2000):
        model.module(torch.ones(64, 4))
    time.sleep(0.05)
dist.barrier()
