"""Each rank starts processes of its own, and one of those raises.

link: https://github.com/mguti97/PnLCalib/issues/6
kind: exception
rank: 0
says: raised PermissionError: api_key not configured
"""

import torch
import torch.distributed as dist
from kit import RANK, join


def work(_):
    if RANK == 0:
        raise PermissionError("api_key not configured")


join()
torch.multiprocessing.start_processes(work, start_method="fork")
dist.barrier()
