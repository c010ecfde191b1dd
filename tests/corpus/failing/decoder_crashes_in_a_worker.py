"""A native decoder crashes in a loader's worker.

link: https://github.com/pytorch/pytorch/issues/53894
kind: segfault
rank: 2
"""

import ctypes

from kit import RANK, Rows, replica, step
from torch.utils.data import DataLoader

model, optimizer = replica()
rows = Rows(lambda index: RANK == 2 and index == 5 and ctypes.string_at(0))
for batch in DataLoader(rows, 2, num_workers=1):
    step(model, optimizer, batch)
