"""One rank's end, and what that alone says."""

import functools
import signal
from dataclasses import dataclass

from clustersession.diagnosis import rules, tracebacks
from clustersession.diagnosis.rules import Match, Rule, Weight
from clustersession.model.stacks import Stack
from clustersession.model.status import WorkerStatus
from clustersession.model.vitals import Vitals
from clustersession.model.words import signal_name

_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_OF_THOSE_LEFT = (signal.SIGTERM, signal.SIGABRT, signal.SIGPIPE)  # how victims end, too
_LAST_LINES = 12
_NO_ROOM = 16 << 20


@dataclass(frozen=True)
class RankOutcome:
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


def _how_it_ended(status: WorkerStatus) -> tuple[int | None, bool, str | None, Vitals]:
    return status.exit, status.frozen, status.refusal, status.vitals or Vitals()


@functools.lru_cache(maxsize=1024)  # the scheduler asks again at every turn
def _finding(
    raised: str | None,
    tail: str,
    exit: int | None,
    frozen: bool,
    refusal: str | None,
    vitals: Vitals,
) -> Finding:
    if refusal:
        return Finding("cannot_start", Weight.CAUSE, f"could not start: {refusal.rstrip('.')}")
    if frozen:
        what = "was frozen by a stop signal, and so was ended"
        return Finding("hang", Weight.CAUSE, what, "Look for a debugger, or for job control.")
    tail, number = tracebacks.plain(tail), signal_of(WorkerStatus(0, exit=exit, raised=raised))
    recent = "" if vitals.stderr_is_stale else tail
    words = tracebacks.last_words(recent, _LAST_LINES)
    chain = tracebacks.last_chain(tracebacks.plain(raised) if raised else recent)
    may_follow_error = number in (None, signal.SIGABRT, signal.SIGTERM)
    if raised or (chain and may_follow_error and not tracebacks.is_outlived(chain[-1])):
        found = _of_exception(chain or [f"\n{raised}"], recent)
    elif number in (None, signal.SIGABRT) and (match := rules.rule_for(words)):
        found = _of_rule(*match)
    elif number:
        found = _of_signal(number, words, vitals)
    else:
        last = words.rpartition("\n")[2].strip()[:200]
        saying = f", after writing {last!r}" if last else ""
        found = Finding("exit", Weight.BARE, f"exited with status {exit}{saying}")
    return _with_facts(found, tracebacks.last_words(tail, 5 * _LAST_LINES), vitals)


def _of_exception(chain: list[str], tail: str) -> Finding:
    """The innermost counts: clean-up after a bug can meet a closed connection too."""
    headlines = [tracebacks.headline(part) for part in chain]
    matches = [rules.rule_for(*pair) for pair in zip(headlines, chain, strict=True)]
    # A fallback that follows a failed import may fail for a reason of its own.
    telling = (
        m
        for m, part in zip(matches[:-1], chain, strict=False)
        if m and (m[0].kind != "import_error" or "During handling" not in part)
    )
    match = next(telling, matches[-1])
    if match and match[0].weight > Weight.BARE and match is not matches[0]:
        match = None
    if (match and match[0].weight > Weight.BARE) or rules.VAGUE.search(headlines[-1]):
        match = _clearer(match, tail)
    raised = f"raised {headlines[-1].splitlines()[0][:300].rstrip('.: ')}"
    return _of_rule(*match, raised) if match else Finding("exception", Weight.CAUSE, raised)


def _clearer(match: Match | None, tail: str) -> Match | None:
    """What the lines before the traceback say, where that is more."""
    before = tracebacks.last_words(tail.rpartition(tracebacks.TRACEBACK)[0], _LAST_LINES)
    earlier = rules.rule_for(before)
    if earlier is None:
        return match
    weight = earlier[0].weight
    if match is None:
        return earlier if weight <= Weight.CAUSE else None
    if match[0].weight == Weight.DOUBTFUL:
        return earlier
    return earlier if Weight.NETWORK <= weight < match[0].weight else match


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
    weight = Weight.BARE if number in _OF_THOSE_LEFT else Weight.CAUSE
    return Finding("killed", weight, died, "" if number == signal.SIGABRT else rules.KILLED.advice)


def _with_facts(found: Finding, words: str, vitals: Vitals) -> Finding:
    match = rules.rule_for(words)
    if match and match[0].weight == Weight.FACT:
        return _of_rule(*match)
    lost_loader = found.sign.endswith("Killed.") or "exited unexpectedly" in found.what
    return _of_rule(rules.HOST_OOM, "") if lost_loader and vitals.oom_killed else found
