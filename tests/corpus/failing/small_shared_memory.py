"""A container's /dev/shm is too small for the batches of a loader's worker.

link: https://github.com/pytorch/pytorch/issues/5040
kind: shm_full
rank: 1
needs: mount
"""

import os
import sys

import torch
from kit import replica, step
from torch.utils.data import DataLoader

if os.environ["RANK"] == "1" and "--inside" not in sys.argv:
    mount = 'mount -t tmpfs -o size=1m none /dev/shm && exec "$0" "$1" --inside'
    os.execvp("unshare", ["unshare", "--mount", "sh", "-c", mount, sys.executable, __file__])
model, optimizer = replica()
for batch in DataLoader([torch.ones(200_000, 4)] * 4, 2, num_workers=1):
    step(model, optimizer, batch[0, :2])
