"""There is no DDP, and the ranks average their weights every other step."""

import torch
import torch.distributed as dist
from kit import join, step

join()
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for index in range(10):
    step(model, optimizer)
    for weight in model.parameters() if index % 2 else ():
        dist.all_reduce(weight.data.div_(3))
