"""Loads a framework's integration when the script imports that framework, and never before."""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from clustersession.model import specs, versions
from clustersession.model.errors import ClusterError
from clustersession.model.orders import NO_JOB
from clustersession.protocol import rank
from clustersession.rank import channel

_INTEGRATIONS = {
    "transformers.trainer": "clustersession.integrations.transformers",
    "lightning.pytorch": "clustersession.integrations.lightning",
    "pytorch_lightning": "clustersession.integrations.lightning",
}
_WRITERS = dict.fromkeys(
    ("torch.utils.tensorboard.writer", "tensorboardX.writer"),
    "clustersession.integrations.tensorboard",
)
_FAKE_GROUP = "clustersession.integrations.fake_group"
_COST = (
    "A kill or a rescale restarts every rank, and loses all steps since a checkpoint that the "
    "script itself resumes from. A rescale also changes the global batch."
)
_COST_IN_CELL = "A kill ends the cell, and loses all steps since its last checkpoint."


def watch_imports() -> None:
    is_ddp = "TORCHELASTIC_ERROR_FILE" in os.environ  # Ray and MPI start ranks in their own ways
    watched = dict(_WRITERS)
    if is_ddp and os.environ.get(specs.ELASTIC_VARIABLE) != "0":
        # TrainingArguments makes the process group, which a late rank must not wait for.
        watched.update({**_INTEGRATIONS, "transformers.training_args": _FAKE_GROUP})
        if specs.FIRST_SIZE_VARIABLE in os.environ:
            watched["torch"] = _FAKE_GROUP  # the script may make it before it imports a framework
    for name in watched.keys() & sys.modules.keys():
        _install(watched.pop(name), sys.modules[name])
    sys.meta_path.insert(0, _ImportHook(watched))


def say_ordinary(reason: str) -> None:
    """Tell the user, once, that the job's training is not carried through a kill."""
    is_in_cell = channel.job_id() == NO_JOB
    message = (
        f"This Trainer runs as an ordinary script, since {reason}. "
        f"{_COST_IN_CELL if is_in_cell else _COST}"
    )
    if os.environ["RANK"] == "0":
        if is_in_cell or os.environ["CLUSTERSESSION_ATTEMPT"] == "1":
            print(f"clustersession: {message}", file=sys.stderr, flush=True)
        channel.tell(rank.Caution(message))


def _install(integration: str, module: ModuleType) -> None:
    """A release that we do not know may lack what the integration builds on."""
    try:
        importlib.import_module(integration).install(module)
    except (AttributeError, ImportError, KeyError) as error:
        reason = f"this release of {module.__name__.partition('.')[0]} is not supported ({error})"
        say_ordinary(reason)
    except ClusterError:
        say_ordinary(f"it needs torch {versions.OLDEST['torch']} or newer to be carried")


class _ImportHook:
    def __init__(self, watched: dict[str, str]) -> None:
        self._watched = watched

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._watched:
            return None
        finders = (each for each in sys.meta_path if each is not self)
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec and spec.loader:
            loader: Any = _InstallingLoader(spec.loader, self._watched[name])
            spec.loader = loader
        return spec


class _InstallingLoader:
    def __init__(self, loader: Any, integration: str) -> None:
        self._loader, self._integration = loader, integration

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _install(self._integration, module)
