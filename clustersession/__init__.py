"""Interactive cluster sessions, where any node can be killed while training goes on.

Every node imports this file, so each name is loaded only when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clustersession import aio, elastic
    from clustersession.client.blocking import Job, Session, attach, sessions, start
    from clustersession.model.errors import (
        BadInput,
        CellFailed,
        CheckpointError,
        ClusterError,
        JobCancelled,
        JobFailed,
        Overtaken,
        Timeout,
    )
    from clustersession.model.snapshot import Diagnosis
    from clustersession.providers.local import Local
    from clustersession.worker.reporting import report

__version__ = "0.1.0"
__all__ = [
    "BadInput",
    "CellFailed",
    "CheckpointError",
    "ClusterError",
    "Diagnosis",
    "Job",
    "JobCancelled",
    "JobFailed",
    "Local",
    "Overtaken",
    "Session",
    "Timeout",
    "aio",
    "attach",
    "elastic",
    "report",
    "sessions",
    "start",
]

_HOMES = {
    **dict.fromkeys(("Job", "Session", "attach", "sessions", "start"), "client.blocking"),
    "Diagnosis": "model.snapshot",
    "Local": "providers.local",
    "report": "worker.reporting",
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
