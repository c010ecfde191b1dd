"""One rank's own metric stops it early, and it waits in the final barrier while the others train.

link: https://github.com/huggingface/transformers/issues/17478
kind: hang
rank: 1
says: barrier
"""

import torch.distributed as dist
from kit import RANK, replica, step

model, optimizer = replica()
for index in range(10):
    step(model, optimizer)
    if RANK == 1 and index == 4:
        break
dist.barrier()
