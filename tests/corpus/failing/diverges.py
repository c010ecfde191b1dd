r"""The learning rate is too high, and the script stops once it sees a NaN.

link: https://github.com/allenai/OLMo/issues/498
kind: exception
says: nan loss[\s\S]*became inf at step \d+, on ranks 0-2 at once
"""

from kit import replica, step

model, optimizer = replica()
optimizer.param_groups[0]["lr"] = 1e6
for _ in range(50):
    if step(model, optimizer).isnan():
        raise ValueError("nan loss encountered")
