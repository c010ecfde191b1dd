r"""One rank has seen a class more, so its confusion matrix is larger. Its neighbour aborts.

link: https://github.com/Lightning-AI/pytorch-lightning/issues/19604
kind: collective_mismatch
rank: 1
says: float\[11, 11\] on rank 1
"""

import torch
import torch.distributed as dist
from kit import RANK, join

join()
classes = 11 if RANK == 1 else 10
dist.all_reduce(torch.zeros(classes, classes))
dist.barrier()
