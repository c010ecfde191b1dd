"""`Roles`, with which users describe a job's roles."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from clustersession.client.runtimes import ConfiguredRuntime, JobRequest
from clustersession.model import checks
from clustersession.model.durations import Duration, seconds
from clustersession.model.errors import BadInput
from clustersession.runtimes.roles.messages import RolesSpec, placeholders_in

Names = str | Sequence[str]
_MOST_PROCESSES = 10_000
_NOT_ROLES = ("timeout", "hang_timeout", "max_restarts", "grace", "nodes", "ranks_per_node", "port")


class Roles(ConfiguredRuntime):
    """One program in named roles, as in `s.run(..., runtime=Roles(ps=2, worker=2))`.

    Args:
        order: Each of these roles starts when those before it are ready, and unlisted ones last. By
            default all start at once.
        ready: For each role, a regular expression for the line that says that a process is ready.
            By default it is ready when it listens on its `{port}`.
        ready_timeout: How long to wait for that before the job fails.
        servers: The roles that are stopped once all others have finished. By default they are all
            but `chief`; with no chief, all but `worker`; and with neither, `ps`.
        logs: Globs of files whose new lines join the process's log.
        scratch: A shared folder in which `{scratch}` is made. By default it is the job's folder or,
            where nodes have only a copy of that, their home.
        **counts: Each role's number of processes. "auto" is one for each rank that the job's nodes
            have room for.
    """

    _spec: RolesSpec

    def __init__(
        self,
        *,
        order: Names = (),
        ready: Mapping[str, str] | None = None,
        ready_timeout: Duration = 600,
        servers: Names | None = None,
        logs: checks.PathLike | Sequence[checks.PathLike] = (),
        scratch: checks.PathLike | None = None,
        **counts: int | Literal["auto"],
    ) -> None:
        if not counts:
            raise BadInput("Roles needs roles and their counts, as in Roles(ps=2, worker=2).")
        if not isinstance(scratch, str | os.PathLike | None):
            raise BadInput(f"scratch must be a folder's path, not {scratch!r}.")
        self._spec = spec = RolesSpec(
            {role: _count(role, count) for role, count in counts.items()},
            _usual_servers(counts) if servers is None else _names(servers, "servers", counts),
            _names(order, "order", counts),
            _patterns({} if ready is None else ready, counts),
            seconds(ready_timeout, "ready_timeout"),
            checks.words([logs] if isinstance(logs, str | os.PathLike) else logs, "logs"),
            None if scratch is None else os.fspath(scratch),
        )
        if not any(count != 0 and role not in spec.servers for role, count in spec.counts.items()):
            raise BadInput("Roles needs a process that is no server, or the job could never end.")

    def __repr__(self) -> str:
        counts = {role: "auto" if n is None else n for role, n in self._spec.counts.items()}
        return f"Roles({', '.join(f'{role}={count!r}' for role, count in counts.items())})"

    def _split_arguments(self, args: Sequence[Any]) -> tuple[Sequence[Any], tuple[str, ...]]:
        for at, value in enumerate(args):
            if isinstance(value, str) and placeholders_in(value) & self._spec.placeholders:
                if not all(isinstance(later, str) for later in args[at:]):
                    raise BadInput(
                        f"Only strings can follow {value!r} among a function's arguments."
                    )
                return args[:at], tuple(args[at:])
        return args, ()


def check_job(job: JobRequest) -> None:
    if job.options is None:
        raise BadInput(
            "runtime must be roles with their counts, such as Roles(ps=2, worker=2), not 'roles'."
        )


def _count(role: str, count: Any) -> int | None:
    if not re.fullmatch(r"[A-Za-z]\w*", role, re.ASCII):
        raise BadInput(f"{role!r} cannot be a role's name: use letters, digits and '_'.")
    if role in _NOT_ROLES:
        raise BadInput(f"{role!r} is not an option of Roles, and would be taken for a role.")
    if isinstance(count, str) and count == "auto":
        return None
    number = checks.whole_number(count, f"The count of the role {role!r}", 0)
    if number > _MOST_PROCESSES:
        raise BadInput(f"A role can have up to {_MOST_PROCESSES} processes, not {number}.")
    return number


def _usual_servers(counts: Mapping[str, object]) -> tuple[str, ...]:
    """Under a chief, TensorFlow's workers never exit either."""
    deciding = next((role for role in ("chief", "worker") if counts.get(role)), None)
    return tuple(role for role in counts if (role != deciding if deciding else role == "ps"))


def _names(given: Iterable[str], what: str, counts: Mapping[str, object]) -> tuple[str, ...]:
    names = checks.words([given] if isinstance(given, str) else given, what)
    for name in names:
        if name not in counts:
            raise BadInput(f"{what} names {name!r}, but the roles are: {', '.join(counts)}.")
        if names.count(name) > 1:
            raise BadInput(f"{what} names {name!r} twice.")
    return names


def _patterns(ready: object, counts: Mapping[str, object]) -> dict[str, str]:
    if not isinstance(ready, Mapping) or not all(isinstance(p, str) for p in ready.values()):
        raise BadInput(f"ready must be a dict such as {{'ps': 'Started server'}}, not {ready!r}.")
    roles = _names(list(ready), "ready", counts)
    return {role: checks.pattern(ready[role]).pattern for role in roles}
