"""Its step is compiled whole, with a handler and an optimizer inside.

needs: soak
"""

import torch
from kit import replica, step


class Model(torch.nn.Linear):
    def forward(self, batch):
        try:
            scale = {}["scale"]
        except KeyError:
            scale = 2
        return super().forward(batch) * scale


torch._dynamo.config.error_on_recompile = True
bare = Model(4, 2)
bare.compile(fullgraph=True)
model, optimizer = replica(bare)
for _ in range(4):
    step(model, optimizer)
torch._dynamo.config.error_on_recompile = False
before = bare.weight.detach().clone()
compiled_step = torch.compile(step, backend="eager")
for _ in range(4):
    compiled_step(model, optimizer)
assert not bare.weight.equal(before)


def prints_in_a_handler(batch):
    try:
        scale = {}["scale"]
    except KeyError:
        print("no scale")
        scale = 2
    return batch * scale


frames = torch._dynamo.utils.counters["frames"]
frames.clear()
torch.compile(prints_in_a_handler, backend="eager")(torch.ones(1))
assert frames["total"] <= 5, frames
