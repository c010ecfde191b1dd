"""Each rank scores its own share, and none needs another."""

import torch
from kit import RANK

with torch.no_grad():
    print(torch.nn.Linear(4, 2)(torch.ones(RANK + 1, 4)).sum())
