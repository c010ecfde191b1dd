"""One rank waits for a lock file that a dead run has left behind.

link: https://github.com/huggingface/transformers/issues/30859
kind: hang
rank: 2
says: rank 2 is at train.py
"""

from pathlib import Path

import filelock
from kit import RANK, replica, step

model, optimizer = replica()
for _ in range(3):
    step(model, optimizer)
Path("cache-2.lock").touch()
with filelock.SoftFileLock(f"cache-{RANK}.lock"):
    step(model, optimizer)
