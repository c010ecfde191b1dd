"""One rank has frozen a layer that the others train.

link: https://github.com/yifan123/flow_grpo/issues/245
kind: collective_mismatch
rank: 1
"""

import torch
from kit import RANK, replica, step

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
model[0].requires_grad_(RANK != 1)
step(*replica(model))
