"""The first way fails, and the handler trains in another way, prints and exits."""

import sys

from kit import replica, step


def train(fused):
    for _ in range(4):
        step(model, optimizer)
        if fused:
            raise RuntimeError("no fused kernel")


def train_plainly():
    train(fused=False)
    print("done")


model, optimizer = replica()
try:
    train(fused=True)
except RuntimeError:
    train_plainly()
    sys.exit(0)
