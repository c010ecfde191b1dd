"""Its dataset replaces samples that it cannot read, up to the very last."""

import json
import sys

from kit import RANK, Rows, replica, step
from torch.utils.data import DataLoader


def load(index):
    try:
        json.loads("{" if index % 2 == RANK % 2 else "{}")
    except Exception as error:
        print("skipping a sample:", error, file=sys.stderr)


model, optimizer = replica()
for batch in DataLoader(Rows(load), 2):
    step(model, optimizer, batch)
load(RANK)
