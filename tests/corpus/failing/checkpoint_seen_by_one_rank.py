"""Only one rank sees the checkpoint, and waits in a broadcast that the others skip.

link: https://github.com/KempnerInstitute/KempnerForge/issues/49
kind: hang
rank: 0
says: broadcast.* on rank 0
"""

from pathlib import Path

import torch
import torch.distributed as dist
from kit import RANK, join

join()
if RANK == 0:
    Path("latest-0").touch()
if Path(f"latest-{RANK}").exists():
    dist.broadcast_object_list([{"step": 100}])
dist.all_reduce(torch.ones(3))
