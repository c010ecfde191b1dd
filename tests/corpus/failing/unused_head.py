"""A second head takes no part in the loss.

link: https://github.com/pytorch/pytorch/issues/43259
kind: unused_parameters
"""

import torch
from kit import replica, step

bare = torch.nn.Linear(4, 2)
bare.head = torch.nn.Linear(2, 2)
model, optimizer = replica(bare)
for _ in range(3):
    step(model, optimizer)
