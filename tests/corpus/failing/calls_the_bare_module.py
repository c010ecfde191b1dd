"""The script wraps its model in DDP, and then calls the module inside.

link: https://github.com/rwth-i6/returnn/issues/1332
kind: separate_copies
rank: none
says: exchange nothing
"""

from kit import replica, step

model, optimizer = replica()
for _ in range(10):
    step(model.module, optimizer)
