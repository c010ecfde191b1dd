"""Lightning's Trainer, from `lightning.pytorch` or from its copy `pytorch_lightning`."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from clustersession.integrations import fake_group, job
from clustersession.integrations.lightning import evaluation, rank_info, sharding, training
from clustersession.integrations.patching import wrap


def install(module: ModuleType) -> None:
    """Called once the script has imported one of the two packages."""
    loops = sys.modules[f"{module.__name__}.loops"]
    fake_group.install(module)
    rank_info.install(module)
    sharding.install(module)
    wrap(module.Trainer, "_run", _run)
    wrap(loops._EvaluationLoop, "run", evaluation.run)
    for loop in (loops._FitLoop, loops._EvaluationLoop):
        wrap(loop, "setup_data", rank_info.set_up_data)
    # Last, since the others do nothing without it.
    wrap(loops._FitLoop, "run", functools.partial(training.fit, module))


def _run(
    original: Callable[..., Any], trainer: Any, model: Any, ckpt_path: Any = None, **keywords: Any
) -> Any:
    if job.first_size():
        rank_info.show_rank(trainer.global_rank)
    # The checkpoint may be gone by now, or on another node. The other ranks have its state.
    has_other_source = job.is_late() if sharding.is_asked_for(trainer) else job.joins_others()
    skips_resume = bool(ckpt_path) and trainer.state.fn == "fit" and has_other_source
    vars(trainer)[training.SKIPS_RESUME] = skips_resume
    return original(trainer, model, None if skips_resume else ckpt_path, **keywords)
