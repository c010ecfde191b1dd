"""What an exception means, from its type, its number and where it came from.

Its message counts only where a library has no better way to say what happened. Paths and lines of
source never do.
"""

import errno
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from clustersession.diagnosis import rules, tracebacks
from clustersession.diagnosis.findings import Finding, checked, of_rule
from clustersession.diagnosis.rules import Match, Weight
from clustersession.model.evidence import RaisedError
from clustersession.model.frames import collective_in
from clustersession.model.vitals import Vitals

_BY_ERRNO = {
    errno.ENOSPC: rules.DISK_FULL,
    errno.EDQUOT: rules.DISK_FULL,
    errno.EMFILE: rules.OPEN_FILES,
    errno.ENFILE: rules.OPEN_FILES,
    errno.EADDRINUSE: rules.PORT_IN_USE,
    errno.ENOMEM: rules.NO_MEMORY,
    errno.ECONNRESET: rules.LOST_CONNECTION,
    errno.EPIPE: rules.LOST_CONNECTION,
}
# Libraries report with a RuntimeError or a type of their own. These carry the user's words.
_USERS_WORDS = re.compile(r"__main__\..*|(Value|Key|Index|Type|Attribute|Assertion|Name)Error")
_OF_PEERS = re.compile(r"(tensorflow|grpc|horovod|torch\.distributed)\.")
_CHILDREN = re.compile(r"/multiprocessing/|/torch/utils/data/(dataloader|_utils/signal_handling)")
_VARIABLE_ADVICE = "Nodes do not have your shell's variables. Give this one with `env=` or `--env`."
_RAY_DEATH = re.compile(r"ray\.exceptions\.(WorkerCrashed|ActorDied|RayActor)Error")
_RAY_ADVICE = "That worker's last lines are in `clustersession logs --all`."
_LAST_LINES = 12


def finding_of(chain: Sequence[RaisedError], vitals: Vitals, before: str = "") -> Finding:
    """`before` is what the rank wrote on stderr before the exception."""
    errors = list(unwrapped(chain))
    matches = [_match(error) for error in errors]
    match = _deciding(errors, matches)
    if is_about_a_child(errors) and not (match and match[0].weight <= Weight.BARE):
        match = _clearer(None, rules.rule_for(tracebacks.last_words(before, _LAST_LINES)))
    elif (match and match[0].weight > Weight.BARE) or rules.VAGUE.search(str(errors[-1])):
        match = _clearer(match, rules.rule_for(tracebacks.last_words(before, _LAST_LINES)))
    raised = f"raised {in_words(errors)}"
    if match:
        return checked(of_rule(*match, raised), vitals, raised)
    if _RAY_DEATH.fullmatch(errors[-1].type):  # which does not say why
        return Finding("exception", Weight.CAUSE, raised, _RAY_ADVICE, certainty="unsure")
    last = errors[-1].frames[-1:]
    if (
        errors[-1].type == "KeyError"
        and last
        and re.search(r"(/os\.py|<frozen os>)$", last[0].file)
    ):
        what = f"needs the variable {errors[-1].message}, which is not set there"
        return Finding("exception", Weight.CAUSE, f"{what} (KeyError)", _VARIABLE_ADVICE)
    return Finding("exception", Weight.CAUSE, raised)


def is_about_a_child(chain: Sequence[RaisedError]) -> bool:
    """Whether it came while the rank waited for a process of its own, or took data from one."""
    return any(
        _CHILDREN.search(frame.file) for error in chain for frame in error.frames[-1:]
    ) or any(error.type.endswith("BrokenProcessPool") for error in chain)


def in_words(chain: Sequence[RaisedError]) -> str:
    """The last of the rank's own exceptions, and the one that began it."""
    errors = list(unwrapped(chain))
    own = [error for error in errors if not error.collective] if not errors[0].collective else []
    first, last = (own[0], own[-1]) if own else (errors[0], errors[0])
    return str(last) if str(first) == str(last) else f"{last}, after {first}"


def unwrapped(chain: Sequence[RaisedError]) -> Iterator[RaisedError]:
    """A loader, a pool and Ray hand an exception on as text, in the message of another."""
    for error in chain:
        quoted = tracebacks.parse(error.message.rpartition(tracebacks.TRACEBACK)[2])
        is_same_type = quoted.type.rpartition(".")[2] in error.type
        if quoted.frames and quoted.type:
            bases = (error.type, *error.bases) if is_same_type else ()
            yield replace(quoted, bases=bases, is_cause=error.is_cause)
        else:
            yield error


def _deciding(errors: Sequence[RaisedError], matches: Sequence[Match | None]) -> Match | None:
    """The first counts, since clean-up after a bug can meet a closed connection too."""
    for error, match in zip(errors, matches, strict=True):
        # A fallback that follows a failed import may fail for a reason of its own.
        is_fallen_back = error is not errors[-1] and not error.is_cause
        if match is None or (match[0].kind == "import_error" and is_fallen_back):
            continue
        if match[0].weight <= Weight.BARE:
            return match
        if error is errors[0] and match[0].weight > Weight.DOUBTFUL:
            return match
    return matches[0] if matches[0] and matches[0][0].weight == Weight.DOUBTFUL else None


def _match(error: RaisedError) -> Match | None:
    if error.errno is not None:
        rule = _BY_ERRNO.get(error.errno)
        places = (error.subject, *(frame.file for frame in error.frames[-1:]))
        is_shared = any(re.search(r"^/dev/shm/|/multiprocessing/synchronize", p) for p in places)
        rule = rules.SHM_FULL if rule is rules.DISK_FULL and is_shared else rule
        return (rule, str(error)) if rule else None
    if error.is_a("ImportError", "ModuleNotFoundError"):
        return rules.IMPORT_ERROR, str(error)
    if error.is_a("MemoryError"):
        return rules.NO_MEMORY, str(error)
    if _USERS_WORDS.fullmatch(error.type) and not any(f.is_library for f in error.frames[-1:]):
        return None
    is_of_peers = error.collective or collective_in(error.frames) or _OF_PEERS.match(error.type)
    match = rules.rule_for(f"{error.type}: {error.message}", is_of_peers=bool(is_of_peers))
    if match and match[0].weight == Weight.FACT and not error.type.startswith("ray."):
        return None  # the kernel and the provider do not speak through exceptions
    if match is None and error.collective and "gloo/transport" in error.message:
        return rules.ECHO, str(error)
    return match


def _clearer(match: Match | None, earlier: Match | None) -> Match | None:
    """What native code wrote before a vague exception, where that says more."""
    if earlier is None:
        return match
    weight = earlier[0].weight
    if match is None:
        return earlier if weight <= Weight.CAUSE else None
    if match[0].weight == Weight.DOUBTFUL:
        return earlier
    return earlier if Weight.NETWORK <= weight < match[0].weight else match
