"""Early stopping leaves the loops with an exception of its own."""

from kit import replica, step


class Converged(Exception):
    pass


model, optimizer = replica()
try:
    for index in range(100):
        step(model, optimizer)
        if index == 5:
            raise Converged
except Converged:
    print("converged")
