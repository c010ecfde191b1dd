"""The loop ends when its stream does, in a bare handler."""

from kit import Rows, replica, step
from torch.utils.data import DataLoader

model, optimizer = replica()
batches = iter(DataLoader(Rows(), 2))
while True:
    try:
        step(model, optimizer, next(batches))
    except Exception:
        break
