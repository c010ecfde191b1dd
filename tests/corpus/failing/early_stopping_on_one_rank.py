"""Only the rank whose own metric is good enough stops.

link: https://github.com/Lightning-AI/pytorch-lightning/issues/379
kind: collective_timeout
rank: 0
says: finished while
"""

import torch.distributed as dist
from kit import RANK, replica, step

model, optimizer = replica()
for epoch in range(10):
    step(model, optimizer)
    if epoch / (10 + 10 * RANK) > 0.45:
        break
dist.destroy_process_group()
