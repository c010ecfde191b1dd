"""What a client asks of a runtime before it submits a job."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from clustersession.model import registry
from clustersession.model.errors import BadInput
from clustersession.model.runtime_data import RuntimeData


class ConfiguredRuntime:
    """The base of an object that users pass as `runtime=`, to give that runtime options."""

    _spec: RuntimeData

    def _split_arguments(self, args: Sequence[Any]) -> tuple[Sequence[Any], tuple[str, ...]]:
        """A function's arguments: those to pickle, and the last ones, for the policy to fill in."""
        return args, ()


@dataclass(frozen=True)
class JobRequest:
    """What the `check_job` of a runtime's `client` module gets. It raises BadInput to refuse."""

    target: object
    python: str | None  # where it is not the session's
    options: RuntimeData | None


def choose_runtime(
    runtime: object, target: object, python: str | None
) -> tuple[str, RuntimeData | None]:
    """The runtime's name and options, if it accepts the job."""
    if isinstance(runtime, ConfiguredRuntime):
        name, options = runtime._spec.runtime, runtime._spec
    elif isinstance(runtime, str) and "=" not in runtime:
        name, options = runtime, None
    else:
        raise BadInput(
            "runtime must be a name such as 'mpi', or roles with their counts such as "
            f"Roles(ps=2, worker=2), not {runtime!r}."
        )
    if (found := registry.find_runtime(name)).has("client"):
        found.load("client").check_job(JobRequest(target, python, options))
    return name, options
