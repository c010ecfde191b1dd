"""Reports the scalars that a script gives to a `SummaryWriter`, of torch or of tensorboardX."""

import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from clustersession.integrations.patching import wrap
from clustersession.model.debug import log_and_ignore
from clustersession.model.status import LoopStatus
from clustersession.rank.reporting import reporter

_FRAMEWORKS = ("transformers", "lightning", "lightning_fabric", "pytorch_lightning")
_first_folders: dict[tuple[str, str], str] = {}  # by job and tag: that of the first writer


def install(module: ModuleType) -> None:
    wrap(module.SummaryWriter, "add_scalar", _add_scalar)
    wrap(module.SummaryWriter, "add_scalars", _add_scalars)


def _add_scalar(
    original: Callable[..., None],
    writer: Any,
    tag: str,
    scalar_value: Any,
    global_step: Any = None,
    *args: Any,
    **keywords: Any,
) -> None:
    original(writer, tag, scalar_value, global_step, *args, **keywords)
    _report(writer, {tag: scalar_value}, global_step)


def _add_scalars(
    original: Callable[..., None],
    writer: Any,
    main_tag: str,
    tag_scalar_dict: Mapping[str, Any],
    global_step: Any = None,
    *args: Any,
    **keywords: Any,
) -> None:
    original(writer, main_tag, tag_scalar_dict, global_step, *args, **keywords)
    _report(writer, {f"{main_tag}/{k}": it for k, it in tag_scalar_dict.items()}, global_step)


def _report(writer: Any, values: Mapping[str, Any], step: Any) -> None:
    to = reporter()
    if to is None or _is_reported_by_framework():
        return
    with log_and_ignore(TypeError, ValueError, OverflowError, RuntimeError):  # no number
        numbers = {
            _name(writer, str(tag)): float(value.item() if hasattr(value, "item") else value)
            for tag, value in values.items()
        }
        own = to.step
        step = None if step is None else int(step)
        if loop := _loop_status():
            # The loop counts the job's steps. A writer may count samples, which would run ahead.
            reached = own if own is not None else loop.resumed or (0 if loop.attempt < 2 else None)
            if step is None or step > (reached or 0) + 2:
                step = reached
        to.send(step, numbers)
        if loop or to.counts_steps:
            to.step = own


def _loop_status() -> LoopStatus | None:
    """None until an elastic loop has begun. Importing a framework loads its code for no loop."""
    supervisors = getattr(sys.modules.get("clustersession.elastic.supervision"), "_current", ())
    return next((each.status for each in supervisors if each.status.attempt), None)


def _name(writer: Any, tag: str) -> str:
    """Writers for training and for validation often use the same tags."""
    folder = os.path.normpath(getattr(writer, "log_dir", None) or getattr(writer, "logdir", ""))
    first = _first_folders.setdefault((os.environ["CLUSTERSESSION_JOB"], tag), folder)
    return tag if folder == first else f"{os.path.basename(folder)}/{tag}"


def _is_reported_by_framework() -> bool:
    """Whether the caller is the logger of a Trainer whose rows are reported as they are logged."""
    job = sys.modules.get("clustersession.integrations.job")
    if job is None or not job.first_size():
        return False
    caller = sys._getframe(4).f_globals.get("__name__", "")
    return str(caller).partition(".")[0] in _FRAMEWORKS
