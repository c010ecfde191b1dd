"""A runtime turns a rank's place in an attempt into what that rank is started with."""

import functools
from dataclasses import dataclass
from importlib import metadata
from typing import Protocol

from clustersession.model.errors import BadInput
from clustersession.model.orders import Placement
from clustersession.model.specs import JobSpec


@dataclass(frozen=True)
class Context:
    run_id: str  # the same for every attempt of a job, and for no other job
    scratch: str  # a folder on the node, new for each worker


class Runtime(Protocol):
    def environment(self, job: JobSpec, place: Placement, context: Context) -> dict[str, str]: ...


@functools.cache
def find_runtime(name: str) -> Runtime:
    if name == "ddp":  # a controller that runs from the bundle has no entry points
        from clustersession.runtimes.ddp import Ddp

        return Ddp()
    installed = metadata.entry_points(group="clustersession.runtimes")
    if name not in installed.names:
        known = ", ".join(sorted({"ddp", *installed.names}))
        raise BadInput(f"There is no runtime {name!r}; the installed ones are: {known}.")
    runtime: Runtime = installed[name].load()()
    return runtime
