"""One rank's loss is NaN once, and all ranks skip that update."""

import torch
from kit import RANK, replica

model, optimizer = replica()
for index in range(8):
    loss = model(torch.ones(2, 4)).sum() * (float("nan") if (RANK, index) == (1, 3) else 1)
    optimizer.zero_grad()
    loss.backward()
    if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
        optimizer.step()
