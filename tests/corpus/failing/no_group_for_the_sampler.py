"""A script for one process asks for its rank without a process group.

link: https://github.com/liucongg/ChatGLM-Finetuning/issues/142
kind: exception
says: Default process group has not been initialized
"""

import torch
from kit import Rows

sampler = torch.utils.data.DistributedSampler(Rows())
