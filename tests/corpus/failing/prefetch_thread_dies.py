"""A prefetching thread dies, and the main thread waits for ever on its queue.

link: https://github.com/deepseek-ai/DeepSpec/pull/78
kind: hang
rank: 1
says: lost its thread .* to ValueError: shard 7 is damaged
"""

import queue
import threading

import torch
from kit import RANK, replica, step


def prefetch():
    for index in range(10):
        if RANK == 1 and index == 4:
            raise ValueError("shard 7 is damaged")
        ready.put(torch.ones(2, 4))


model, optimizer = replica()
ready = queue.Queue(2)
threading.Thread(target=prefetch, daemon=True).start()
for _ in range(10):
    step(model, optimizer, ready.get())
