"""What Lightning takes to be this process's rank and the number of ranks.

The number stays the job's first size, as the script's `devices` and `num_nodes` say.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only

from clustersession.integrations import fake_group, job
from clustersession.integrations.patching import do_nothing, replaced, wrap

_logical: list[int] = []  # the logical rank whose batch is running


def install(package: ModuleType) -> None:
    strategies = package.strategies
    parallel, single = strategies.ParallelStrategy, strategies.SingleDeviceStrategy
    _override(parallel, "global_rank", lambda _: _rank())
    _override(parallel, "world_size", _size)
    for kind in (strategies.DDPStrategy, strategies.ModelParallelStrategy):
        _override(kind, "distributed_sampler_kwargs", _sampler_options)
    single.global_rank = property(lambda _: _rank() if job.first_size() == 1 else 0, do_nothing)
    single.is_global_zero = property(lambda strategy: strategy.global_rank == 0)
    environments = importlib.import_module(f"{package.__name__}.plugins.environments")
    wrap(environments.TorchElasticEnvironment, "validate_settings", _validate)
    connector = sys.modules[f"{package.__name__}.trainer.connectors.data_connector"]
    barrier = connector._InfiniteBarrier
    vars(connector)["_InfiniteBarrier"] = lambda: (
        contextlib.nullcontext() if fake_group.is_active() else barrier()
    )


def show_rank(rank: int) -> None:
    vars(rank_zero_only)["rank"] = rank


@contextlib.contextmanager
def as_logical_rank(rank: int) -> Iterator[None]:
    _logical.append(rank)
    try:
        with replaced(rank_zero_only, rank=_rank()):
            yield
    finally:
        _logical.pop()


def set_up_data(original: Callable[[Any], None], loop: Any) -> None:
    """A rank that started late builds its loaders at another time than the others."""
    size = job.first_size()
    is_on_one_device = size > 1 and loop.trainer.world_size == 1
    if not (size and job.is_wanted()) or is_on_one_device:
        original(loop)
        return
    local = {"barrier": do_nothing, "broadcast": lambda value, src=0: value}
    with (
        fake_group.as_rank(job.scripts_rank() % size, size),
        replaced(loop.trainer.strategy, **local),
    ):
        original(loop)


def _override(kind: type, name: str, getter: Callable[[Any], Any]) -> None:
    original = vars(kind)[name].fget
    setattr(kind, name, property(lambda self: getter(self) if job.first_size() else original(self)))


def _rank() -> int:
    if _logical:
        return _logical[-1]
    return max(job.scripts_rank(), 1) if job.joins_others() else job.scripts_rank()


def _is_predicting(strategy: Any) -> bool:
    trainer = getattr(strategy.lightning_module, "_trainer", None)
    return trainer is not None and trainer.state.fn == "predict" and not job.is_alone()


def _size(strategy: Any) -> int:
    return job.rank_and_size()[1] if _is_predicting(strategy) else job.first_size()


def _sampler_options(strategy: Any) -> dict[str, int]:
    return {"num_replicas": _size(strategy), "rank": _rank() % _size(strategy)}


def _validate(original: Callable[..., None], *args: Any, **keywords: Any) -> None:
    if not job.first_size():
        original(*args, **keywords)
