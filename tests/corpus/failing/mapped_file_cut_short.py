"""A data file is rewritten while a loader's worker has it mapped. /dev/shm has room.

link: https://github.com/pytorch/pytorch/issues/108861
kind: bus_error
rank: 1
says: tokens-1.bin was cut short
"""

import os

import numpy as np
from kit import RANK, Rows, replica, step
from torch.utils.data import DataLoader

model, optimizer = replica()
np.ones((8, 4096), "f4").tofile(path := f"tokens-{RANK}.bin")
tokens = np.memmap(path, "f4", "r", shape=(8, 4096))
if RANK == 1:
    os.truncate(path, 4 * 4096 * 4)
for batch in DataLoader(Rows(lambda index: tokens[index].sum()), 2, num_workers=1):
    step(model, optimizer, batch)
