"""A Hugging Face Trainer on a tiny GPT-2. Its first attempt holds at step 12, to be killed."""

import sys
import threading

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

resuming = "--resume" in sys.argv


class Tell(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print(f"step {state.global_step} on {args.process_index} of {args.world_size}")
        if state.global_step == 12 and not resuming:
            threading.Event().wait()


torch.manual_seed(0)
config = GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (200, 8))]
arguments = TrainingArguments(
    "out", max_steps=20, save_steps=5, use_cpu=True, report_to=[], ddp_backend="gloo"
)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=[Tell])
trainer.train(resume_from_checkpoint=resuming or None)
