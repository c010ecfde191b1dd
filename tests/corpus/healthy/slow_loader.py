"""One rank's loader takes long for a batch in the middle of an epoch."""

import time

from kit import RANK, Rows, replica, step
from torch.utils.data import DataLoader

model, optimizer = replica()
rows = Rows(lambda index: time.sleep(22 if (RANK, index) == (1, 6) else 0))
for batch in DataLoader(rows, 2, num_workers=1):
    step(model, optimizer, batch)
