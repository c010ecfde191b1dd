"""Every exception that clustersession raises."""

from typing import TYPE_CHECKING

from clustersession.model.words import printable, ranks_in_words

if TYPE_CHECKING:
    from clustersession.model.snapshot import Diagnosis


class ClusterError(Exception):
    """The base of every exception that clustersession raises."""

    def __str__(self) -> str:
        return printable(super().__str__())


class BadInput(ClusterError, ValueError):
    """A request was refused, and changed nothing. It is also a `ValueError`."""


class Timeout(ClusterError, TimeoutError):
    """A wait ran out, and what it waited for goes on. It is also a `TimeoutError`."""


class Overtaken(ClusterError):
    """A later command asked for something else while this one waited."""


class JobCancelled(ClusterError):
    """The job was cancelled, or its session was stopped."""


class JobFailed(ClusterError):
    """The job failed.

    Args:
        diagnosis: The first cause, which is kept as the attribute `diagnosis`.
    """

    def __init__(self, diagnosis: "Diagnosis") -> None:
        super().__init__(diagnosis)
        self.diagnosis = diagnosis


class CellFailed(ClusterError):
    """Code that was sent to the ranks raised on some of them, or they were lost.

    Its `rank` is the lowest of those.

    Args:
        errors: Each such rank's traceback, or how it was lost. It is kept as the attribute
            `errors`.
    """

    def __init__(self, errors: dict[int, str]) -> None:
        super().__init__(errors)
        self.errors = errors
        self.rank = min(errors)

    def __str__(self) -> str:
        ranks_by_error: dict[str, list[int]] = {}
        for rank, error in sorted(self.errors.items()):
            ranks_by_error.setdefault(error.rstrip(), []).append(rank)
        return "\n".join(
            f"On {ranks_in_words(ranks)}:\n{printable(error)}"
            for error, ranks in ranks_by_error.items()
        )


class CheckpointError(ClusterError):
    """A checkpoint is missing, or is not the right one."""


class ProtocolError(ClusterError):
    """A message between our processes was damaged, or comes from another version."""


class Hopeless(ClusterError):
    """A node cannot be had, and asking again would change nothing, or do harm."""


class Unreachable(ClusterError):
    """The login host that runs the session does not answer just now."""
