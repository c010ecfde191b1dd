"""The ranks gather predictions, and one has fewer.

link: https://github.com/pytorch/pytorch/issues/156627
kind: collective_mismatch
rank: 2
"""

import torch
import torch.distributed as dist
from kit import RANK, join

join()
predictions = torch.ones(30 if RANK == 2 else 32)
dist.all_gather([torch.empty_like(predictions) for _ in range(3)], predictions)
dist.barrier()
