"""A folder is renamed under a rank. Its name has the words of a kill for memory.

link: https://github.com/huggingface/transformers/issues/27925
kind: exception
rank: 1|2
says: FileNotFoundError
"""

from pathlib import Path

import torch.distributed as dist
from kit import RANK, join

join()
if RANK == 0:
    Path("tmp-oom_kill-test").mkdir()
    Path("tmp-oom_kill-test").rename("checkpoint-49")
dist.barrier()
if RANK:
    Path("tmp-oom_kill-test").rename("checkpoint-49")
dist.barrier()
