"""Which set-ups of Trainer can be carried exactly."""

from typing import Any

import transformers

from clustersession.integrations import attributes, job
from clustersession.integrations.job import Unsupported

TESTED = ("5.26", "5.27")
_REPLACED = (
    *("_inner_training_loop", "_run_epoch", "_maybe_log_save_evaluate", "get_batch_samples"),
    "_wrap_model",
)
_FROM_TRL = ("SFTTrainer", "_BaseTrainer", "BaseTrainer")
_DISTRIBUTED = ("MULTI_CPU", "MULTI_GPU", "FSDP")


def check_trainer(trainer: Any) -> None:
    job.check_version("transformers", transformers.__version__, TESTED)
    _check_class(type(trainer))
    args, accelerator = trainer.args, trainer.accelerator
    kind, loading = accelerator.distributed_type.name, args.accelerator_config
    parallelism = getattr(accelerator, "parallelism_config", None)
    used = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP1, whose flat shards cannot be split anew": (
            trainer.is_fsdp_enabled and not accelerator.is_fsdp2
        ),
        "tensor, context or sequence parallelism": parallelism is not None,
        "a model that is spread over devices": trainer.is_model_parallel or args.n_gpu > 1,
        "auto_find_batch_size": args.auto_find_batch_size,
        "a hyperparameter search": trainer.hp_search_backend is not None,
        "ddp_static_graph": getattr(args, "ddp_static_graph", None),
        "split_batches": loading.split_batches,
        "even_batches=False": not loading.even_batches,
        "use_seedable_sampler=False": not loading.use_seedable_sampler,
        "batch_rebalance": getattr(args, "train_sampling_strategy", "") == "batch_rebalance",
        "an optimizer that steps in the backward pass": _steps_in_backward(args),
        "fp8": accelerator.mixed_precision == "fp8",
    }
    if feature := next((name for name, is_used in used.items() if is_used), None):
        raise Unsupported(f"it uses {feature}")
    if kind == "NO" and job.logical_size() > 1:
        raise Unsupported(
            "it is not distributed, and each rank trains a copy of its own (on CPUs, pass "
            "use_cpu=True to TrainingArguments)"
        )
    if kind not in ("NO", *_DISTRIBUTED):
        raise Unsupported(f"it runs on {kind}")


def check_for_fsdp(trainer: Any) -> None:
    """Before Accelerate shards the model, since by then it is too late to leave it to Trainer."""
    from clustersession.elastic.sharding import adoption  # slow to import

    model = trainer.model
    adoption.reshard(model)
    if any(map(attributes.is_sharded, model.parameters())):
        job.check_sharding(model)
    elif trainer.accelerator.state.fsdp_plugin.ignored_modules:
        raise Unsupported("it uses FSDP's ignored_modules")
    elif reason := adoption.obstacle_in(model, model.named_parameters()):
        raise Unsupported(reason)


def _check_class(kind: type) -> None:
    for parent in kind.__mro__[: kind.__mro__.index(transformers.Trainer)]:
        if parent.__module__.startswith("trl.") and parent.__name__ not in _FROM_TRL:
            raise Unsupported(f"{parent.__name__} keeps state of its own on each rank")
        if replaced := next((name for name in _REPLACED if name in vars(parent)), None):
            raise Unsupported(f"{parent.__name__} overrides {replaced}")


def _steps_in_backward(args: Any) -> bool:
    name = str(getattr(args.optim, "value", args.optim))
    return "layerwise" in name or "lomo" in name
