"""The same words from torch, on a disk with room: the file has met a limit on its size.

link: https://github.com/ykdai/Flare7K/issues/25
kind: exception
rank: 0
says: on a disk with .* free
"""

import resource

import torch
from kit import RANK, replica, step

model, optimizer = replica(torch.nn.Linear(4, 10_000))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
if RANK == 0:
    torch.save(model.state_dict(), "last.pt")
step(model, optimizer)
