"""A distance is zero on one rank. The loss is finite, and its gradient is not.

link: https://github.com/facebookresearch/dinov2/issues/314
kind: not_finite
rank: 2
says: gradient of nan, at step 104
"""

import torch
from kit import RANK, replica

import clustersession as cs

model, optimizer = replica(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)))
for index in range(101, 109):
    first, second = model(torch.ones(2, 4) if RANK == 2 and index == 104 else torch.randn(2, 4))
    optimizer.zero_grad()
    (first - second).square().sum().sqrt().backward()
    optimizer.step()
    if RANK == 0:
        cs.report(index)
