"""A GradScaler starts too high, and skips its first steps for their infinite gradients."""

import torch
from kit import replica

model, optimizer = replica()
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, backoff_factor=0.1)
for _ in range(8):
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.ones(2, 4)).float().sum()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
assert scaler.get_scale() < 2.0**20
