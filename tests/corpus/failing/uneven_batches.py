"""One rank has a batch less than the others.

link: https://github.com/pytorch/pytorch/issues/33148
kind: collective_timeout
rank: 2
says: finished while other ranks still needed it
"""

from kit import RANK, replica, step

model, optimizer = replica()
for _ in range(len(range(RANK, 17, 3))):
    step(model, optimizer)
