"""Which set-ups of Lightning's Trainer can be carried exactly."""

import inspect
from types import ModuleType
from typing import Any

import torch

from clustersession.integrations import job
from clustersession.integrations.job import Unsupported
from clustersession.integrations.lightning import sharding

TESTED = ("2.5", "2.6")
_CALLBACKS = ("StochasticWeightAveraging", "BatchSizeFinder", "LearningRateFinder", "ModelPruning")
_PRECISIONS = ("Precision", "MixedPrecision", "HalfPrecision", "DoublePrecision")
_DDP_OPTIONS = {
    *("find_unused_parameters", "bucket_cap_mb", "gradient_as_bucket_view", "broadcast_buffers"),
}


def check_trainer(package: ModuleType, trainer: Any) -> None:
    job.check_version("Lightning", package.__version__, TESTED)
    _check_strategy(package, trainer.strategy)
    module = trainer.lightning_module
    if not module.automatic_optimization:
        raise Unsupported("it optimizes manually")
    if len(trainer.optimizers) != 1:
        raise Unsupported(f"it has {len(trainer.optimizers)} optimizers")
    optimizer = trainer.optimizers[0]
    if is_sharded := sharding.is_asked_for(trainer):
        job.check_sharding(module)
    job.check_training(module, optimizer, is_sharded)
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    precision = type(trainer.precision_plugin).__name__
    used = {
        f"{type(optimizer).__name__}, which runs each step several times": (
            isinstance(optimizer, torch.optim.LBFGS)
            or (closure and closure.default is closure.empty)
        ),
        precision: precision not in _PRECISIONS,
        "dataloader_iter": "dataloader_iter" in inspect.signature(module.training_step).parameters,
        "a val_check_interval of time": getattr(trainer, "_val_check_time_interval", None),
        "reload_dataloaders_every_n_epochs above 1": trainer.reload_dataloaders_every_n_epochs > 1,
    }
    for name in _CALLBACKS:
        used[name] = any(isinstance(c, getattr(package.callbacks, name)) for c in trainer.callbacks)
    if feature := next((name for name, is_used in used.items() if is_used), None):
        raise Unsupported(f"it uses {feature}")


def _check_strategy(package: ModuleType, strategy: Any) -> None:
    kind = type(strategy)
    if kind is package.strategies.SingleDeviceStrategy:
        if job.logical_size() > 1:
            raise Unsupported(
                "it is not distributed, and each rank trains a copy of its own (pass num_nodes "
                "and devices to the Trainer)"
            )
        return
    if kind is package.strategies.DDPStrategy:
        _check_ddp(strategy)
    elif kind is package.strategies.FSDPStrategy:
        raise Unsupported(
            "FSDPStrategy uses FSDP1, whose flat shards cannot be split anew "
            "(ModelParallelStrategy with fully_shard is carried)"
        )
    elif kind is not package.strategies.ModelParallelStrategy:
        raise Unsupported(f"its strategy is {kind.__name__}")
    elif strategy._tensor_parallel_size > 1:
        raise Unsupported("it uses tensor parallelism")
    if strategy.world_size != job.logical_size():
        raise Unsupported("its devices and num_nodes are not those of the job")


def _check_ddp(strategy: Any) -> None:
    if strategy._start_method != "popen":
        raise Unsupported("its strategy starts processes of its own")
    if strategy._ddp_comm_hook is not None:
        raise Unsupported("it uses a communication hook")
    if unknown := {name for name, value in strategy._ddp_kwargs.items() if value} - _DDP_OPTIONS:
        raise Unsupported(f"it uses DDP's {min(unknown)}")
