"""Adam's epsilon is zero in float16, so the first update spoils the weights of all ranks.

link: https://github.com/pytorch/pytorch/issues/147437
kind: not_finite
rank: none
says: at step 1,
"""

import torch
from kit import replica, step

model, _ = replica(torch.nn.Linear(4, 2).half())
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5):
    step(model, optimizer, torch.zeros(2, 4).half())
