"""drifting_trainer.py NAME STOP: an unchanged Trainer script that never converges.

Its steps are slow until the file STOP appears, which names the last one.
"""

import os
import sys
import time
from pathlib import Path

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

name, stop = sys.argv[1:]


class Model(torch.nn.Linear):
    def forward(self, inputs, labels):
        time.sleep(0 if os.path.exists(stop) else 0.12)
        return {"loss": (super().forward(inputs) * labels).mean()}


class Ending(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if os.path.exists(stop) and state.global_step >= int(Path(stop).read_text()):
            control.should_training_stop = True


torch.manual_seed(0)
model = Model(5, 3).double()
data = [{"inputs": row[:5], "labels": row[5:]} for row in torch.randn(600, 8).double()]
arguments = TrainingArguments(
    f"{name}-output",
    max_steps=10**6,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    save_strategy="no",
    disable_tqdm=True,
    report_to=[],
    use_cpu=True,
)
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Ending()])
trainer.train()
if trainer.is_world_process_zero():
    torch.save(model.state_dict(), f"{name}.pt")
