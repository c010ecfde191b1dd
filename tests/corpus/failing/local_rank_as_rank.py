"""The script gives `init_process_group` its rank within the node.

link: https://github.com/pytorch/pytorch/issues/23074
kind: environment|hang
rank: 1|2
says: passed rank=0, where RANK is
"""

import os

import torch.distributed as dist
from kit import join

join(rank=int(os.environ["LOCAL_RANK"]), world_size=3)
dist.barrier()
