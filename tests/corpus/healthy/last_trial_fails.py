"""The last trial of a sweep fails, as any trial may."""

import torch
from kit import replica, step


def trial(width):
    try:
        for index in range(4):
            step(model, optimizer, torch.ones(2, width if index == 2 else 4))
    except Exception as error:
        print("trial failed:", error)


model, optimizer = replica()
for width in (4, 5):
    trial(width)
