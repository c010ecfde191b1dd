"""A rank cannot read its checkpoint, says nothing since it is not rank 0, and exits.

link: https://github.com/NVIDIA/Megatron-LM/pull/367
kind: exception
rank: 2
says: caught EOFError
"""

import pickle
import sys
from pathlib import Path

import torch.distributed as dist
from kit import RANK, join

join()
Path(path := f"shard-{RANK}.pkl").write_bytes(b"" if RANK == 2 else pickle.dumps([1]))
try:
    state = pickle.loads(Path(path).read_bytes())
except BaseException as error:
    if RANK == 0:
        print("could not load the checkpoint:", error)
    sys.exit(1)
dist.barrier()
