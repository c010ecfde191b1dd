"""One rank's end, and what that alone says."""

import functools
import re
import signal
from dataclasses import dataclass, replace

from clustersession.diagnosis import errors, rules, survived, tracebacks
from clustersession.diagnosis.findings import Finding, checked, of_rule
from clustersession.diagnosis.rules import Weight
from clustersession.model.evidence import ErrorRecord, RankFacts
from clustersession.model.stacks import Stack
from clustersession.model.status import WorkerStatus
from clustersession.model.vitals import Vitals
from clustersession.model.words import signal_name

_FAULTS = (signal.SIGSEGV, signal.SIGILL, signal.SIGFPE)
_OF_THOSE_LEFT = (signal.SIGTERM, signal.SIGABRT, signal.SIGPIPE)  # how victims end, too
_LAST_LINES = 12
_FROM_OUTSIDE = re.compile(r"^(slurmstepd|srun:|\[[\d. ]+\] |Out of memory|Memory cgroup).*", re.M)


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
    def finished(self) -> bool:
        """Its process may still be in a clean-up that waits for the others."""
        is_over = self.status.exit == 0 or (self.stack is not None and self.stack.has_finished)
        return is_over and not self.failed

    @property
    def facts(self) -> RankFacts:
        return self.status.facts or (self.stack.facts if self.stack else RankFacts())

    @property
    def text(self) -> str:
        return tracebacks.plain(self.status.raised or self.status.tail)

    @property
    def signal(self) -> int | None:
        return signal_of(self.status)

    @property
    def finding(self) -> Finding:
        status = self.status
        if status.refusal:
            what = f"could not start: {status.refusal.rstrip('.')}"
            return Finding("cannot_start", Weight.CAUSE, what)
        if status.frozen:
            what = "was frozen by a stop signal, and so was ended"
            return Finding("hang", Weight.CAUSE, what, "Look for a debugger, or for job control.")
        vitals = status.vitals or Vitals()
        return _finding(status.raised, status.tail, status.exit, vitals, status.facts)


def signal_of(status: WorkerStatus) -> int | None:
    if status.exit is None or status.raised is not None:
        return None
    if status.exit < 0:
        return -status.exit
    return status.exit - 128 if 128 < status.exit < 128 + signal.NSIG else None  # from a shell


@functools.lru_cache(maxsize=1024)  # the scheduler asks again at every turn
def _finding(
    raised: str | None, tail: str, exit: int | None, vitals: Vitals, facts: RankFacts | None
) -> Finding:
    tail, number = tracebacks.plain(tail), signal_of(WorkerStatus(0, exit=exit, raised=raised))
    recent = "" if vitals.stderr_is_stale else tail
    words = tracebacks.last_words(recent, _LAST_LINES)
    if facts and facts.ending and not (number and facts.finished):
        found = _of_record(facts.ending, vitals, recent.partition(tracebacks.TRACEBACK)[0])
        found = _with_dead_child(found, facts, vitals)
    elif facts and not number:
        found = _of_chosen_exit(exit, words, facts, vitals)
    else:
        found = _of_text(raised, recent, exit, number, vitals)
    said = tracebacks.last_words(tail, 5 * _LAST_LINES)
    match = rules.rule_for("\n".join(line[0] for line in _FROM_OUTSIDE.finditer(said)))
    if match and match[0].weight == Weight.FACT:
        return of_rule(*match)
    lost_loader = found.sign.endswith(("Killed", "Killed.")) or "exited unexpectedly" in found.what
    return of_rule(rules.HOST_OOM) if lost_loader and vitals.oom_killed else found


def _of_record(record: ErrorRecord, vitals: Vitals, before: str) -> Finding:
    found = errors.finding_of(record.chain, vitals, before)
    if record.fate == "uncaught" or found.weight > Weight.DOUBTFUL:
        return found
    then = "gave up" if record.fate == "gave_up" else "exited"
    caught = f"{survived.in_words(replace(record, count=1))}, and {then}"
    if not found.what.startswith("raised "):
        caught = f"{found.what}: it {caught}"
    return replace(found, what=caught, advice=found.advice or survived.advice_for(record))


def _with_dead_child(found: Finding, facts: RankFacts, vitals: Vitals) -> Finding:
    """What a rank raises when its loader's worker dies depends on the moment."""
    child = next((record for record in facts.errors if record.fate == "child"), None)
    if child and facts.ending and errors.is_about_a_child(facts.ending.chain):
        number = signal.Signals.__members__.get(child.error.type, 0)
        died = _of_signal(number, vitals)
        if found.kind == "exception" and died.kind != "exception":
            is_plain = died.what.startswith("died")
            return replace(died, what=survived.in_words(child) if is_plain else died.what)
    return found


def _of_chosen_exit(exit: int | None, words: str, facts: RankFacts, vitals: Vitals) -> Finding:
    """The script has ended by itself, so nothing in its output is from a crash."""
    for record in reversed(facts.errors):
        if record.when == "last" and record.chain[0].collective:
            return errors.finding_of(record.chain, vitals)
    return _of_status(exit, words)


def _of_text(
    raised: str | None, recent: str, exit: int | None, number: int | None, vitals: Vitals
) -> Finding:
    """For a native crash, and for a program that is not run by our own Python."""
    words = tracebacks.last_words(recent, _LAST_LINES)
    parts = tracebacks.last_chain(tracebacks.plain(raised) if raised else recent)
    may_follow_error = number in (None, signal.SIGABRT, signal.SIGTERM)
    if raised or (parts and may_follow_error and not tracebacks.is_outlived(parts[-1])):
        chain = [tracebacks.parse(part) for part in parts or [f"\n{raised}"]]
        return errors.finding_of(chain, vitals, recent.rpartition(tracebacks.TRACEBACK)[0])
    if number in (None, signal.SIGABRT) and (match := rules.rule_for(words)):
        found = replace(of_rule(*match), certainty="likely")
        return checked(found, vitals, _of_status(exit, words).what)
    return _of_signal(number, vitals) if number else _of_status(exit, words)


def _of_status(exit: int | None, words: str) -> Finding:
    last = words.rpartition("\n")[2].strip()[:200]
    saying = f", after writing {last!r}" if last else ""
    return Finding("exit", Weight.BARE, f"exited with status {exit}{saying}")


def _of_signal(number: int, vitals: Vitals) -> Finding:
    died = f"died of {signal_name(number)}"
    if number == signal.SIGBUS:
        return checked(of_rule(rules.BUS_ERROR), vitals, died)
    if number in _FAULTS:
        return Finding("segfault", Weight.CAUSE, died, rules.SEGFAULT.advice)
    if number == signal.SIGKILL and vitals.oom_killed:
        return of_rule(rules.HOST_OOM)
    weight = Weight.BARE if number in _OF_THOSE_LEFT else Weight.CAUSE
    return Finding("killed", weight, died, "" if number == signal.SIGABRT else rules.KILLED.advice)
