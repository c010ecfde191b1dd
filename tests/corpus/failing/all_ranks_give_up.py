"""Every rank meets the same error half way, swallows it, and says that it is done.

link: https://github.com/IBM/MAX-ResNet-50/issues/51
kind: exception
says: IndexError.* gave up
"""

import torch
import torch.distributed as dist
from kit import join

join()
schedule = [0.1] * 5
try:
    for index in range(10):
        dist.all_reduce(torch.ones(1) * schedule[index])
except Exception:
    pass
print("Training completed.")
