"""A process that makes the batches dies, and its parent waits for the next.

link: https://github.com/cardwing/Codes-for-Lane-Detection/issues/69
kind: hang
rank: 2
says: ZeroDivisionError
"""

import multiprocessing

import torch
from kit import RANK, replica, step


def produce():
    for index in range(6):
        batches.put([[1 / (index - 3 if RANK == 2 else 1)] * 4])


model, optimizer = replica()
batches = multiprocessing.SimpleQueue()
multiprocessing.get_context("fork").Process(target=produce).start()
for _ in range(6):
    step(model, optimizer, torch.tensor(batches.get()))
