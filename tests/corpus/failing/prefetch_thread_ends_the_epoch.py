"""A prefetching thread dies, and its last act looks like the end of the data.

link: https://github.com/facebookresearch/DONERF/issues/7
kind: exception
rank: 2
says: not enough values to unpack
"""

import queue
import threading

import torch
from kit import RANK, replica, step


def prefetch():
    try:
        for index in range(10):
            _, batch = () if RANK == 2 and index == 5 else (index, torch.ones(2, 4))
            ready.put(batch)
    finally:
        ready.put(None)


model, optimizer = replica()
ready = queue.Queue(2)
threading.Thread(target=prefetch).start()
while (batch := ready.get()) is not None:
    step(model, optimizer, batch)
