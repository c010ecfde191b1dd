"""An ordinary script for Hugging Face's Trainer, in float64, with a variant for each option."""

import json
import random

import numpy as np
import torch
import transformers
from accelerate.state import AcceleratorState, DistributedType, PartialState
from faults import OPTIONS, OUT, strike, whole
from torch.nn import functional
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

WORDS, LENGTH = 23, 9


def sample(index):
    own = random.Random(index)
    ids = [own.randrange(2, WORDS) for _ in range(LENGTH)]
    labelled = own.randrange(3, LENGTH + 1)
    return {"input_ids": ids, "labels": ids[:labelled] + [-100] * (LENGTH - labelled)}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, first, last):
        self.indices = range(first, last)

    def __iter__(self):
        return map(sample, self.indices)


def dataset(first, last):
    kind = OPTIONS.get("data")
    if kind == "stream":
        return Stream(first, last)
    rows = [sample(index) for index in range(first, last)]
    if kind is None:
        return rows
    import datasets

    table = datasets.Dataset.from_list(rows)
    return table if kind == "table" else table.to_iterable_dataset(4).shuffle(1, buffer_size=5)


def collate(rows):
    batch = {name: torch.tensor([row[name] for row in rows]) for name in ("input_ids", "labels")}
    if OPTIONS.get("random"):
        batch["input_ids"][torch.rand(len(rows), LENGTH) < np.random.uniform(0, 0.2)] = 1
    return batch


def loss_function(logits, labels, num_items_in_batch=None, **_):
    """The stock one casts to float32."""
    losses = functional.cross_entropy(
        logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum"
    )
    return losses / (num_items_in_batch or labels[:, 1:].ne(-100).sum())


def accuracy(prediction):
    guesses, labels = prediction.predictions[:, :-1].argmax(-1), prediction.label_ids[:, 1:]
    return {"accuracy": (guesses == labels)[labels != -100].mean(), "rows": len(labels)}


class Recorder(TrainerCallback):
    def __init__(self):
        self.steps, self.leaders_losses = [], []

    def on_train_begin(self, args, state, control, **_):
        if state.is_world_process_zero:
            self.file = (OUT / "log.jsonl").open("a", buffering=1)

    def on_step_begin(self, args, state, control, **_):
        strike("step", state.global_step)

    def on_step_end(self, args, state, control, **_):
        self.steps.append(state.global_step)
        strike("after step", state.global_step)

    def on_prediction_step(self, args, state, control, **_):
        strike("evaluating", state.global_step)

    def on_log(self, args, state, control, logs, **_):
        strike("logging", state.global_step)
        if state.is_world_process_zero and state.max_steps:  # once training has begun
            self.leaders_losses.append(logs.get("loss", 0))
            print(json.dumps([state.global_step, sorted(logs)]), file=self.file)


class Annealing(Trainer):
    """Its loss is a plain mean, and depends on what it keeps from one batch to the next."""

    calls, baseline = 0, 0.0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        if return_outputs:
            return outputs.loss, outputs
        self.calls += 1
        self.baseline = 0.5 * self.baseline + 0.5 * outputs.loss.item()
        return outputs.loss * self.baseline / (1 + 0.1 * self.calls)


class Gathering(Trainer):
    def compute_loss(self, model, inputs, *args, **options):
        self.accelerator.gather(inputs["labels"])
        return super().compute_loss(model, inputs, *args, **options)


class OwnBatches(Trainer):
    def get_batch_samples(self, *args):
        return super().get_batch_samples(*args)


def build_model():
    transformers.set_seed(0)
    rate = 0.1 if OPTIONS.get("random") else 0.0
    sizes = {"vocab_size": WORDS, "n_positions": LENGTH + 1, "n_embd": 8, "n_layer": 1, "n_head": 2}
    rates = {"resid_pdrop": rate, "embd_pdrop": rate, "attn_pdrop": rate}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))
    model.loss_function = loss_function
    if OPTIONS.get("peft"):
        import peft

        lora = peft.LoraConfig(r=2, lora_dropout=rate, fan_in_fan_out=True, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    return model if "bf16" in OPTIONS.get("args", {}) else model.double()


def build_trainer(model):
    settings = {
        "output_dir": str(OUT / "checkpoints"),
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 4,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 2,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "save_strategy": "no",
        **OPTIONS.get("args", {}),
    }
    callbacks = [Recorder()]
    if patience := OPTIONS.get("patience"):
        callbacks.append(EarlyStoppingCallback(patience))
    parts = {"train_dataset": dataset(0, 53), "eval_dataset": dataset(100, 115)}
    if OPTIONS.get("trainer") != "SFT":
        kind = globals()[OPTIONS.get("trainer", "Trainer")]
        arguments = TrainingArguments(**settings)
        return kind(
            model, arguments, collate, **parts, compute_metrics=accuracy, callbacks=callbacks
        )
    import tokenizers
    import trl

    words = tokenizers.models.WordLevel({str(n): n for n in range(WORDS)}, "1")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="0", pad_token="0"
    )
    arguments = trl.SFTConfig(**settings, bf16=False)
    return trl.SFTTrainer(
        model, arguments, **parts, processing_class=tokenizer, callbacks=callbacks
    )


def allow_fsdp_on_cpus():
    """Accelerate takes up the request only where it finds GPUs."""
    begin = AcceleratorState.__init__

    def begin_as_on_gpus(state, *args, fsdp_plugin=None, **keywords):
        begin(state, *args, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = begin_as_on_gpus


if OPTIONS.get("shards_on_cpus"):
    allow_fsdp_on_cpus()
model = build_model()
trainer = build_trainer(model)
model.register_forward_hook(lambda *_: strike("forward", trainer.state.global_step))
save = trainer._save_optimizer_and_scheduler
trainer._save_optimizer_and_scheduler = lambda folder: (
    strike("saving", trainer.state.global_step),
    save(folder),
)
if OPTIONS.get("evaluates_first"):
    trainer.evaluate()
trainer.train(OPTIONS.get("resume"))
if OPTIONS.get("twice"):
    trainer.evaluate()
    trainer.args.max_steps = 12
    trainer.train()
history = list(trainer.state.log_history)
final = trainer.evaluate()
trainer.save_model(OUT / "model")
weights = whole(model.state_dict())
if trainer.is_world_process_zero():
    recorder = next(c for c in trainer.callback_handler.callbacks if isinstance(c, Recorder))
    result = {
        "weights": weights,
        "is_sharded": hasattr(model.lm_head.weight, "device_mesh"),
        "logs": [*history, final],
        "steps": trainer.state.global_step,
        "best": trainer.state.best_global_step,
        "callback": [recorder.steps, recorder.leaders_losses],
        "rows": (OUT / "log.jsonl").read_text().splitlines(),
    }
    torch.save(result, OUT / "result.pt")
