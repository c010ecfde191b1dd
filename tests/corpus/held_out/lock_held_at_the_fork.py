"""A loader's worker is forked while a lock is held, and waits for it for ever.

link: https://github.com/pytorch/pytorch/issues/75147
kind: hang
rank: 1
says: utils/data/dataloader.py
"""

import contextlib
import threading

from kit import RANK, Rows, replica, step
from torch.utils.data import DataLoader


def load(index):
    with lock:
        return index


model, optimizer = replica()
lock = threading.Lock()
step(model, optimizer)
with lock if RANK == 1 else contextlib.nullcontext():
    batches = iter(DataLoader(Rows(load), 2, num_workers=1))
for batch in batches:
    step(model, optimizer, batch)
