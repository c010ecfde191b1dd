"""One rank has no label to learn from, and divides its loss by zero. Nothing is reported.

link: https://github.com/allenai/OLMo-core/pull/657
kind: not_finite
rank: 1
says: loss of nan, at step 5
"""

import torch
from kit import RANK, replica

model, optimizer = replica()
for index in range(9):
    mask = torch.zeros(2) if RANK == 1 and index == 5 else torch.ones(2)
    loss = (model(torch.ones(2, 4)).sum(1) * mask).sum() / mask.sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
