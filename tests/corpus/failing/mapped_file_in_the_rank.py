r"""The rank itself reads past the end of a mapped file, and dies without a word.

link: https://github.com/facebookresearch/mmf/issues/441
kind: bus_error
rank: 2
says: /dev/shm has .* free[\s\S]*train.py
"""

from pathlib import Path

import numpy as np
import torch
from kit import RANK, replica, step

model, optimizer = replica()
features = np.memmap(path := f"features-{RANK}.bin", "f4", "w+", shape=(8, 4096))
for index in range(8):
    if RANK == 2 and index == 3:
        Path(path).write_bytes(b"")
    step(model, optimizer, torch.tensor(features[index, :8].reshape(2, 4)))
