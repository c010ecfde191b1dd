"""A layer is checkpointed twice in one pass. The error comes from DDP, and is the script's own.

link: https://github.com/pytorch/pytorch/issues/24005
kind: exception
says: mark a variable ready only once
"""

import torch
from kit import replica, step
from torch.utils.checkpoint import checkpoint


class Twice(torch.nn.Linear):
    def forward(self, batch):
        for _ in range(2):
            batch = checkpoint(super().forward, batch, use_reentrant=True)
        return batch


step(*replica(torch.nn.Sequential(torch.nn.Linear(4, 4), Twice(4, 4))))
