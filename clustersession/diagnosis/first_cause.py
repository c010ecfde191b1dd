"""Which rank failed first, and which only lost their peer."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from clustersession.model.snapshot import Diagnosis
from clustersession.model.status import WorkerStatus
from clustersession.model.words import counted, signal_name, who

_ECHO = re.compile(
    "Connection closed by (remote )?peer|Connection reset by peer|Broken pipe|Socket Timeout"
    "|NCCL communicator was aborted|remote process exited|retrieving ncclUniqueId"
    "|Failed to recv, got 0 bytes|connectFullMesh failed|Socket (unexpectedly )?closed"
)
_FROM_TORCH = re.compile(r"gloo|nccl|c10d|torch[./]distributed|Dist\w*Error", re.IGNORECASE)
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|^\[rank\d+\]: ?", re.MULTILINE)
_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = re.compile(r"(direct cause of the following exception|another exception occurred):\s*$")
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_TAIL_LINES = 20


@dataclass(frozen=True)
class Witness:
    """What is known about one rank of a failing attempt."""

    rank: int
    node: str
    status: WorkerStatus
    role: str = ""

    @property
    def failed(self) -> bool:
        return self.status.raised is not None or bool(self.status.exit)

    @property
    def text(self) -> str:
        return _DECORATION.sub("", self.status.raised or self.status.tail).strip()

    @property
    def signal(self) -> int | None:
        code = self.status.exit
        if code is None or self.status.raised is not None:
            return None
        if code < 0:
            return -code
        return code - 128 if 128 < code < 128 + signal.NSIG else None  # as a shell reports it

    @property
    def echoes(self) -> bool:
        """Whether it failed only because a peer went away."""
        if self.status.frozen or self.signal not in (None, signal.SIGABRT):
            return False
        tracebacks = _last_chain(self.text)
        if not tracebacks:
            return bool(_ECHO.search(self.text))
        # The innermost cause counts: clean-up after a bug can meet a closed connection too.
        return bool(_ECHO.search(_headline(tracebacks[0])) and _FROM_TORCH.search(tracebacks[0]))


def first_cause(witnesses: Sequence[Witness]) -> Diagnosis | None:
    """Blame the first rank that failed for a reason of its own, given ranks in order of failure."""
    origin = next((w for w in witnesses if w.failed and not w.echoes), None)
    return _describe(origin, _victims(witnesses)) if origin else None


def last_resort(witnesses: Sequence[Witness]) -> Diagnosis:
    """What can be said when every failure is an echo."""
    if early := next((w for w in witnesses if w.status.exit == 0), None):
        return Diagnosis(
            "early_exit",
            early.rank,
            early.node,
            f"Rank {early.rank} on {early.node} finished while other ranks still needed it."
            + _victims(witnesses),
            advice="Make sure that every rank runs the same number of steps and collectives.",
        )
    first = next(w for w in witnesses if w.failed)
    return Diagnosis(
        "unknown",
        None,
        None,
        "The ranks lost contact with each other, and none of them shows a cause.",
        _evidence(first.text),
    )


def _describe(origin: Witness, victims: str) -> Diagnosis:
    code, number, tracebacks = origin.status.exit, origin.signal, _last_chain(origin.text)
    advice = ""
    if origin.status.refusal:
        kind, what = "cannot_start", f"could not start: {origin.status.refusal.rstrip('.')}"
    elif origin.status.frozen:
        kind, what = "frozen", "was stopped by a signal and did not go on"
    elif number is not None:
        kind = "segfault" if number in _FAULTS else "killed"
        what = f"died of {signal_name(number)}"
        if number == signal.SIGKILL:
            advice = "If nobody killed it, check whether the node ran out of memory."
    elif tracebacks and _ended_with(origin.status, tracebacks[-1]):
        headline = _headline(tracebacks[-1]).splitlines()[0][:300]
        missing = headline.startswith(("ModuleNotFoundError", "ImportError"))
        kind, what = "import_error" if missing else "exception", f"raised {headline.rstrip('.')}"
        if missing:
            advice = "Install it there, or choose another environment with `python=` or `setup=`."
    else:
        kind, what = "exit", f"exited with status {code}"
    summary = f"{who(origin.rank, origin.role)} on {origin.node} {what}.{victims}"
    evidence = _evidence(origin.text)
    return Diagnosis(kind, origin.rank, origin.node, summary, evidence, advice, code)


def _ended_with(status: WorkerStatus, traceback: str) -> bool:
    """A script may print the traceback of an error that it handles, and exit later for another."""
    last_words = status.exit == 1 and len(_headline(traceback).splitlines()) == 1
    return status.raised is not None or not status.watched or last_words


def _victims(witnesses: Sequence[Witness]) -> str:
    count = sum(w.failed and w.echoes for w in witnesses)
    return f" {counted(count, 'other rank')} only lost a peer." if count else ""


def _last_chain(text: str) -> list[str]:
    """The last traceback and those that led to it, innermost first."""
    parts = text.split(_TRACEBACK)[1:]
    chain = parts[-1:]
    for part in reversed(parts[:-1]):
        if not _CHAINED.search(part):
            break
        chain.insert(0, part)
    return chain


def _headline(traceback: str) -> str:
    """An exception's type and message: what follows the indented frames."""
    found = re.search(r"^\S.*", traceback, re.MULTILINE | re.DOTALL)
    return found.group() if found else "an exception"


def _evidence(text: str) -> str:
    if chain := _last_chain(text):
        return "".join(_TRACEBACK + part for part in chain)
    return "\n".join(text.splitlines()[-_TAIL_LINES:])
