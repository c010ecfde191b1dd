"""Interactive cluster sessions, where any node can be killed while training goes on.

Every node imports this file, so each name is loaded only when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clustersession import aio, elastic
    from clustersession.api.blocking import Job, Session, attach, sessions, start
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
    from clustersession.providers.local import Local
    from clustersession.providers.slurm import Slurm
    from clustersession.providers.ssh import SSH
    from clustersession.rank.reporting import report
    from clustersession.runtimes.roles.client import Roles

__version__ = "0.1.0"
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
    "Roles": "runtimes.roles.client",
    "Diagnosis": "model.snapshot",
    **{name: f"providers.{name.lower()}" for name in ("Command", "EC2", "Local", "Slurm", "SSH")},
    "report": "rank.reporting",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("aio", "elastic"):
        return importlib.import_module(f"{__name__}.{name}")
    home = importlib.import_module(f"{__name__}.{_HOMES.get(name, 'model.errors')}")
    globals()[name] = getattr(home, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext clustersession` calls this."""
    importlib.import_module(f"{__name__}.frontends.jupyter.magics").load(shell)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": f"{__name__}.frontends.jupyter.server"}]
