"""Training is over when an optional upload fails."""

import logging
import shutil

from kit import replica, step

model, optimizer = replica()
for _ in range(4):
    step(model, optimizer)
try:
    for name in ("model.pt", "log.txt"):
        shutil.copy(name, "/no/such/bucket")
except Exception:
    logging.exception("could not upload")
