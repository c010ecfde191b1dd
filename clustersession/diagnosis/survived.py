"""Exceptions that did not end their process. They count only once something has gone wrong."""

from collections.abc import Iterable

from clustersession.diagnosis import errors
from clustersession.model.evidence import ErrorRecord, RankFacts
from clustersession.model.frames import listed

# No handler of the script's has dealt with these.
_UNATTENDED = ("thread", "task", "child", "printed")
_BUFFERED_SECONDS = 60.0


def telling_error(own: RankFacts, peers: Iterable[RankFacts]) -> ErrorRecord | None:
    """The one that may explain why this rank fell out of step. What all ranks handle does not."""
    theirs = [record for peer in peers if peer is not own for record in peer.errors]

    def is_telling(record: ErrorRecord) -> bool:
        if record.fate == "uncaught" or record.chain[0].collective:
            return False
        if record.fate != "handled":
            return True
        same = (r for r in theirs if (r.error.type, r.place) == (record.error.type, record.place))
        return record.when != "before" and all(other.count < record.count for other in same)

    found = [record for record in own.errors if is_telling(record)]
    return max(found, key=lambda r: (r.fate != "handled", r.time), default=None)


def is_unattended(record: ErrorRecord) -> bool:
    return record.fate in _UNATTENDED


def has_ended_the_work(record: ErrorRecord, facts: RankFacts) -> bool:
    """A rank trains on for a little after its reader has died, on the batches that are ready."""
    if is_unattended(record):
        return facts.time - record.time < _BUFFERED_SECONDS
    return record.when == "last"


def in_words(record: ErrorRecord) -> str:
    """To follow a rank's name, such as: lost its thread 'reader' to KeyError: 7 at data.py:3."""
    error = errors.in_words(record.chain) + (f" at {record.place}" if record.place else "")
    if record.fate == "thread":
        return f"lost its thread {record.thread!r} to {error}"
    if record.fate == "task":
        return f"had a task of a pool fail with {error}"
    if record.fate == "child":
        return f"had a child process die of {error}"
    if record.fate == "printed":
        return f"had a helper print a traceback of {error}"
    return f"caught {error}" + (f", {record.count} times" if record.count > 1 else "")


def traceback_of(record: ErrorRecord) -> str:
    if record.fate == "child":
        return ""
    parts = (
        ["Traceback (most recent call last):", *listed(error.frames), str(error)]
        for error in errors.unwrapped(record.chain)
    )
    return "\n".join(line for part in parts for line in part)


def advice_for(record: ErrorRecord) -> str:
    if record.fate == "child":
        return "Do that work in the rank itself, as with num_workers=0, to see where it dies."
    if is_unattended(record):
        return "Mend that error, and have the main thread raise it. The job then fails at once."
    return "Mend that error, or let it end the script. Ranks must skip a step or stop together."
