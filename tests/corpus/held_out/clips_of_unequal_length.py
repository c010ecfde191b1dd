"""One rank's loader worker cannot stack a short clip with the others.

link: https://github.com/imatge-upc/wav2pix/issues/6
kind: exception
rank: 2
says: raised RuntimeError: (stack expects|Trying to resize)
"""

import torch
from kit import RANK, replica, step
from torch.utils.data import DataLoader

model, optimizer = replica()
clips = [torch.ones(3 if (RANK, index) == (2, 5) else 4) for index in range(8)]
for batch in DataLoader(clips, 2, num_workers=1):
    step(model, optimizer, batch)
