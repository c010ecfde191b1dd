"""Interactive cluster sessions, where any node can be killed while training goes on.

Every node imports this file, so each name is loaded only when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clustersession import aio, elastic
    from clustersession.api.blocking import Job, Session, attach, sessions, start
    from clustersession.client.profiling import JobProfile
    from clustersession.model.errors import (
        BadInput,
        CellFailed,
        CheckpointError,
        ClusterError,
        JobCancelled,
        JobFailed,
        Overtaken,
        Timeout,
        Unreachable,
    )
    from clustersession.model.snapshot import Diagnosis
    from clustersession.providers.command import Command
    from clustersession.providers.ec2 import EC2
    from clustersession.providers.kubernetes import Kubernetes
    from clustersession.providers.local import Local
    from clustersession.providers.slurm import Slurm
    from clustersession.providers.ssh import SSH
    from clustersession.rank.reporting import report
    from clustersession.runtimes.roles.client import Roles

__version__ = "0.2.0"
__all__ = [
    "EC2",
    "SSH",
    "BadInput",
    "CellFailed",
    "CheckpointError",
    "ClusterError",
    "Command",
    "Diagnosis",
    "Job",
    "JobCancelled",
    "JobFailed",
    "JobProfile",
    "Kubernetes",
    "Local",
    "Overtaken",
    "Roles",
    "Session",
    "Slurm",
    "Timeout",
    "Unreachable",
    "aio",
    "attach",
    "elastic",
    "report",
    "sessions",
    "start",
]

_HOMES = {
    **dict.fromkeys(("Job", "Session", "attach", "sessions", "start"), "api.blocking"),
    "JobProfile": "client.profiling",
    "Roles": "runtimes.roles.client",
    "Diagnosis": "model.snapshot",
    "report": "rank.reporting",
}


def __getattr__(name: str) -> Any:
    if name in ("aio", "elastic"):
        return importlib.import_module(f"{__name__}.{name}")
    found = None
    if name in __all__:
        home = importlib.import_module(f"{__name__}.{_HOMES.get(name, 'model.errors')}")
        found = getattr(home, name, None)
    found = found or _provider_class(name)
    if found is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found
    return found


def _provider_class(name: str) -> type | None:
    """A built-in provider's module has the name of its class, in lower case."""
    from importlib.util import find_spec

    module = f"{__name__}.providers.{name.lower()}"
    if not (name.isidentifier() and name[0].isupper()) or find_spec(module) is None:
        return None
    plugin: type | None = getattr(importlib.import_module(module), "PLUGIN", None)
    return plugin if plugin and plugin.__name__ == name else None


def __dir__() -> list[str]:
    providers = importlib.import_module(f"{__name__}.providers").all_providers().values()
    classes = (provider.__name__ for provider in providers)
    return sorted({*__all__, *filter(_provider_class, classes)})


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext clustersession` calls this."""
    importlib.import_module(f"{__name__}.frontends.jupyter.magics").load(shell)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": f"{__name__}.frontends.jupyter.server"}]
