"""It runs out of memory, frees what it held, and goes on with a smaller batch."""

import weakref

import torch
from kit import replica, step


def attempt(size):
    activations = torch.ones(4)
    held.append(weakref.ref(activations))
    return torch.ones(size, 4)


model, optimizer = replica()
held = []
for size in (2**50, 2):
    try:
        step(model, optimizer, attempt(size))
    except RuntimeError as error:
        print("out of memory:", error)
    assert held[0]() is None
