"""The ranks have different numbers of batches, and DDP is told so."""

from kit import RANK, replica, step

model, optimizer = replica()
with model.join():
    for _ in range(3 + 2 * RANK):
        step(model, optimizer)
