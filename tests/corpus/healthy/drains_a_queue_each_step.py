"""A handler of everything leaves an inner loop, and the training loop runs to its end."""

from kit import replica, step

model, optimizer = replica()
for _ in range(4):
    losses = [step(model, optimizer)]
    while True:
        try:
            print(losses.pop().item())
        except Exception:
            break
