"""A thread that sends metrics dies, and training does not need it."""

import threading

from kit import replica, step

model, optimizer = replica()
sender = threading.Thread(target=lambda: {}["api_key"])
sender.start()
sender.join()
for _ in range(4):
    step(model, optimizer)
