"""One rank's end, and what that alone says."""

import functools
import signal
from dataclasses import dataclass

from clustersession.diagnosis import rules, tracebacks
from clustersession.diagnosis.rules import Rule, Weight
from clustersession.model.stacks import Stack
from clustersession.model.status import WorkerStatus
from clustersession.model.vitals import Vitals
from clustersession.model.words import signal_name

_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_LAST_LINES = 12
_NO_ROOM = 16 << 20


@dataclass(frozen=True)
class Witness:
    rank: int
    node: str
    status: WorkerStatus
    role: str = ""
    stack: Stack | None = None  # taken when a peer failed

    @property
    def failed(self) -> bool:
        return self.status.raised is not None or bool(self.status.exit)

    @property
    def text(self) -> str:
        return tracebacks.plain(self.status.raised or self.status.tail)

    @property
    def signal(self) -> int | None:
        return signal_of(self.status)

    @property
    def finding(self) -> "Finding":
        return _finding(self.status.raised, self.status.tail, *_how_it_ended(self.status))


@dataclass(frozen=True)
class Finding:
    kind: str
    weight: Weight
    what: str
    advice: str = ""
    sign: str = ""


def signal_of(status: WorkerStatus) -> int | None:
    if status.exit is None or status.raised is not None:
        return None
    if status.exit < 0:
        return -status.exit
    return status.exit - 128 if 128 < status.exit < 128 + signal.NSIG else None  # from a shell


def _how_it_ended(status: WorkerStatus) -> tuple[int | None, bool, bool, str | None, Vitals]:
    return status.exit, status.watched, status.frozen, status.refusal, status.vitals or Vitals()


@functools.lru_cache(maxsize=1024)  # the machine asks again at every turn
def _finding(
    raised: str | None,
    tail: str,
    exit: int | None,
    watched: bool,
    frozen: bool,
    refusal: str | None,
    vitals: Vitals,
) -> Finding:
    if refusal:
        return Finding("cannot_start", Weight.CAUSE, f"could not start: {refusal.rstrip('.')}")
    if frozen:
        what = "was frozen by a stop signal, and so was ended"
        return Finding("hang", Weight.CAUSE, what, "Look for a debugger, or for job control.")
    tail = tracebacks.plain(tail)
    words = tracebacks.last_words(tail, _LAST_LINES)
    number = signal_of(WorkerStatus(0, exit=exit, raised=raised))
    chain = tracebacks.last_chain(tracebacks.plain(raised or tail))
    if chain and not number and (raised or _is_the_end(chain[-1], exit, watched)):
        found = _of_exception(chain, tail)
    elif number in (None, signal.SIGABRT) and (match := rules.rule_for(words)):
        found = _of_rule(*match)
    elif number:
        found = _of_signal(number, words, vitals)
    else:
        found = Finding("exit", Weight.BARE, f"exited with status {exit}")
    return _with_facts(found, words if not chain or number else "", vitals)


def _is_the_end(traceback: str, exit: int | None, watched: bool) -> bool:
    """A script may print the traceback of an error that it handles, and exit later for another."""
    return not watched or (exit == 1 and "\n" not in tracebacks.headline(traceback))


def _of_exception(chain: list[str], tail: str) -> Finding:
    """The innermost counts: clean-up after a bug can meet a closed connection too."""
    headlines = [tracebacks.headline(part) for part in chain]
    matches = [rules.rule_for(*pair) for pair in zip(headlines, chain, strict=True)]
    # A fallback that follows a failed import may fail for a reason of its own.
    telling = (m for m in matches[:-1] if m and m[0].kind != "import_error")
    match = next(telling, matches[-1])
    if match and match[0].weight > Weight.BARE and match is not matches[0]:
        match = None
    is_vague = match[0].weight > Weight.BARE if match else rules.VAGUE.search(headlines[-1])
    before = tracebacks.last_words(tail.rpartition(tracebacks.TRACEBACK)[0], _LAST_LINES)
    earlier = rules.rule_for(before) if is_vague else None
    if earlier and (match is None or Weight.NETWORK <= earlier[0].weight < match[0].weight):
        match = earlier
    raised = f"raised {headlines[-1].splitlines()[0][:300].rstrip('.')}"
    return _of_rule(*match, raised) if match else Finding("exception", Weight.CAUSE, raised)


def _of_rule(rule: Rule, sign: str, otherwise: str = "") -> Finding:
    what = rule.what or otherwise or f"ended with {sign[:300].rstrip('.')}"
    return Finding(rule.kind, rule.weight, what, rule.advice, sign)


def _of_signal(number: int, words: str, vitals: Vitals) -> Finding:
    died = f"died of {signal_name(number)}"
    no_room = vitals.shm_free is not None and vitals.shm_free < _NO_ROOM
    if number == signal.SIGBUS and (no_room or rules.SHM_FULL.sign_in(words)):
        return _of_rule(rules.SHM_FULL, "")
    if number in _FAULTS:
        return Finding("segfault", Weight.CAUSE, died, rules.SEGFAULT.advice)
    if number == signal.SIGKILL and vitals.oom_killed:
        return _of_rule(rules.HOST_OOM, "")
    # A SIGTERM is what launchers and schedulers send to those that are left.
    weight = Weight.BARE if number == signal.SIGTERM else Weight.CAUSE
    return Finding("killed", weight, died, "" if number == signal.SIGABRT else rules.KILLED.advice)


def _with_facts(found: Finding, words: str, vitals: Vitals) -> Finding:
    match = rules.rule_for(words)
    if match and match[0].weight == Weight.FACT:
        return _of_rule(*match)
    lost_loader = found.sign.endswith("Killed.") or "exited unexpectedly" in found.what
    return _of_rule(rules.HOST_OOM, "") if lost_loader and vitals.oom_killed else found
