"""One rank's download is reset twice, and it prints the tracebacks."""

import logging

from kit import RANK, replica, step

model, optimizer = replica()
for attempt in range(3):
    try:
        if RANK == 1 and attempt < 2:
            raise ConnectionResetError(104, "Connection reset by peer")
        break
    except Exception:
        logging.exception("download failed")
step(model, optimizer)
