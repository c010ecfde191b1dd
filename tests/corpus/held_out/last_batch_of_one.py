"""One rank's last batch has a single sample, which BatchNorm refuses inside DDP's forward.

link: https://github.com/fastai/fastai/issues/1352
kind: exception
rank: 2
says: more than 1 value per channel
"""

import torch
from kit import RANK, replica, step
from torch.utils.data import DataLoader

model, optimizer = replica(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)))
for batch in DataLoader(torch.randn(17, 4)[RANK::3], 2):
    step(model, optimizer, batch)
