"""Rank 0 saves to a full disk, and torch's error has no errno.

link: https://github.com/SWivid/F5-TTS/issues/458
kind: disk_full
rank: 0
"""

import torch
from kit import RANK, replica, step

model, optimizer = replica(torch.nn.Linear(4, 10_000))
if RANK == 0:
    torch.save(model.state_dict(), "/dev/full")
step(model, optimizer)
