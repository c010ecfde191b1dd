"""The task that fills a buffer fails inside a future that nobody asks.

link: https://github.com/microsoft/unilm/issues/1286
kind: hang
rank: 0
says: task of a pool fail with FileNotFoundError
"""

import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from kit import RANK, replica, step


def fill():
    for index in range(6):
        if RANK == 0 and index == 3:
            Path("shard-3.tsv").read_text()
        buffer.put(torch.ones(2, 4))


model, optimizer = replica()
buffer = queue.Queue()
ThreadPoolExecutor(1).submit(fill)
for _ in range(6):
    step(model, optimizer, buffer.get())
