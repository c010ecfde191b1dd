"""A Trainer is to keep the best model by a metric that its evaluation does not give.

link: https://github.com/urchade/GLiNER/issues/140
kind: exception
says: KeyError.*eval_f1
needs: soak
"""

import torch
import transformers


class Model(torch.nn.Linear):
    def forward(self, rows, labels):
        return {"loss": (super().forward(rows) - labels).square().mean()}


data = [{"rows": torch.ones(4), "labels": torch.ones(1)}] * 48
every = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "metric_for_best_model": "f1"}
arguments = transformers.TrainingArguments("out", use_cpu=True, max_steps=4, **every)
transformers.Trainer(Model(4, 1), arguments, train_dataset=data, eval_dataset=data).train()
