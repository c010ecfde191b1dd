"""drifting_trainer.py NAME STOP STEPS: an unchanged Trainer script that never converges.

Its steps are slow until the file STOP appears.
"""

import os
import sys
import time

import torch
from transformers import Trainer, TrainingArguments

name, stop, steps = sys.argv[1:]


class Model(torch.nn.Linear):
    def forward(self, inputs, labels):
        time.sleep(0 if os.path.exists(stop) else 0.2)
        return {"loss": (super().forward(inputs) * labels).mean()}


torch.manual_seed(0)
model = Model(5, 3).double()
data = [{"inputs": row[:5], "labels": row[5:]} for row in torch.randn(600, 8).double()]
arguments = TrainingArguments(
    f"{name}-output",
    max_steps=int(steps),
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    save_strategy="no",
    disable_tqdm=True,
    report_to=[],
    use_cpu=True,
)
trainer = Trainer(model, arguments, train_dataset=data)
trainer.train()
if trainer.is_world_process_zero():
    torch.save(model.state_dict(), f"{name}.pt")
