"""Its data is a set of error messages."""

import sys

from kit import replica, step

model, optimizer = replica()
for text in ("CUDA out of memory", "Bus error", "oom_kill event", "Connection closed by peer"):
    print(f"Traceback (most recent call last):\nRuntimeError: {text}", file=sys.stderr)
    step(model, optimizer)
