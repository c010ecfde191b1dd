"""The end of its input is caught by a handler of everything."""

import io
import pickle

from kit import replica, step

model, optimizer = replica()
file = io.BytesIO(pickle.dumps("batch") * 4)
while True:
    try:
        pickle.load(file)
    except Exception:
        break
    step(model, optimizer)
