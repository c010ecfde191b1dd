"""A script for one process is run on three ranks.

link: https://github.com/gswycf/SignGraph/issues/18
kind: separate_copies
rank: none
says: never formed a process group
"""

import torch
from kit import step

model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(5):
    step(model, optimizer)
