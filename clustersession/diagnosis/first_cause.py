"""Which rank failed first, and which only lost their peer."""

import re
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from clustersession.diagnosis import errors, launch, rules, stacks, survived
from clustersession.diagnosis.blaming import blame, shown, victims_in_words
from clustersession.diagnosis.collectives import Mismatch, find_mismatch
from clustersession.diagnosis.findings import Finding
from clustersession.diagnosis.outcomes import RankOutcome
from clustersession.diagnosis.rules import Weight
from clustersession.model.snapshot import Diagnosis
from clustersession.model.vitals import Vitals
from clustersession.model.words import counted, ranks_in_words, who

_IN_STEP = (
    "Give every rank the same steps and collectives, or let cs.elastic.Loop deal out the data."
)
_NO_CAUSE = "`clustersession logs --all` has every rank's output, and `doctor` checks the nodes."


def first_cause(outcomes: Sequence[RankOutcome], bystanders: int = 0) -> Diagnosis | None:
    """Blame a rank that failed for a reason of its own, given ranks in order of failure.

    `bystanders` are further ranks that are known to have only lost it.
    """
    origins = [w for w in outcomes if w.failed and not _was_left_behind(w, outcomes)]
    origin = min(origins, key=lambda w: w.finding.weight, default=None)
    if origin is None or origin.finding.weight > Weight.DOUBTFUL:
        return None
    found = origin.finding
    if found.weight == Weight.DOUBTFUL:
        if len(list(_of_weight(found.weight, outcomes))) > 1:
            return None
        found = replace(found, certainty="likely")
    if found.kind == "collective_mismatch":
        return _mismatched(origin, outcomes)
    if found.kind in ("port_in_use", "exception") and (wrong := _misconfigured(origin, outcomes)):
        return wrong
    return blame(origin, found, outcomes, bystanders)


def last_resort(outcomes: Sequence[RankOutcome]) -> Diagnosis:
    """What can be said when no rank has failed for a reason of its own."""
    failed = [w for w in outcomes if w.failed]
    early = [w for w in outcomes if w.finished]
    for each in () if early else failed:
        if wrong := _misconfigured(each, outcomes):
            return wrong
    if cut_off := next(_of_weight(Weight.NETWORK, outcomes), None):
        return blame(cut_off, replace(cut_off.finding, certainty="likely"), outcomes)
    if mismatch := _recorded_mismatch(outcomes):
        return _of_mismatch(mismatch, outcomes)
    if early:
        return _finished_early(early, outcomes)
    if waiter := next(_of_weight(Weight.TIMEOUT, outcomes), None):
        return _timed_out(waiter, outcomes)
    first, found = failed[0], failed[0].finding
    name = f"{who(first.rank, first.role)} on {first.node}"
    summary = f"{name} was the first to fail: it {found.what}. Nothing shows why."
    rank = first.rank if first.rank >= 0 else None
    return Diagnosis("unknown", rank, first.node, summary, shown(first), _NO_CAUSE, None, "unsure")


def is_plain_to_see(outcomes: Sequence[RankOutcome]) -> bool:
    """Whether what `last_resort` says now would hardly change by waiting."""
    if any(w.finished for w in outcomes) or any(_of_weight(Weight.NETWORK, outcomes)):
        return all(w.failed or w.finished or w.stack for w in outcomes)
    return any(_of_weight(Weight.TIMEOUT, outcomes)) and len(_absentees(outcomes)) == 1


def of_lost_node(node: str, rank: int | None, message: str, bystanders: int) -> Diagnosis:
    """The message has the provider's words."""
    match = rules.rule_for(message)
    fact = match[0] if match and match[0].weight == Weight.FACT else None
    kind = fact.kind if fact else "network" if "reach each other" in message else "node_lost"
    summary = message + victims_in_words(bystanders, bystanders)
    return Diagnosis(kind, rank, node, summary, advice=fact.advice if fact else "")


def of_failed_collective(error: str) -> Diagnosis:
    summary = "A collective failed although every rank is alive."
    if (match := rules.rule_for(error)) and match[0].weight < Weight.ECHO:
        return Diagnosis(match[0].kind, None, None, summary, error, match[0].advice, None, "likely")
    return Diagnosis("unknown", None, None, summary, error, _NO_CAUSE, certainty="unsure")


def _of_weight(weight: Weight, outcomes: Sequence[RankOutcome]) -> Iterator[RankOutcome]:
    return (w for w in outcomes if w.failed and w.finding.weight == weight)


def _was_left_behind(outcome: RankOutcome, outcomes: Sequence[RankOutcome]) -> bool:
    """A rank that was ended after its peers had timed out did not fail by that."""
    is_ended = outcome.finding.kind == "killed" and outcome.signal == signal.SIGTERM
    return is_ended and any(_of_weight(Weight.TIMEOUT, outcomes[: outcomes.index(outcome)]))


def _misconfigured(outcome: RankOutcome, outcomes: Sequence[RankOutcome]) -> Diagnosis | None:
    """The rank could not join its group, after its script had changed how to."""
    ending, changes = outcome.facts.ending, outcome.facts.changes
    functions = [frame.function for frame in ending.error.frames] if ending else []
    if not (ending and changes and "init_process_group" in functions):
        return None
    is_taken = outcome.finding.kind == "port_in_use"
    if not (ending.error.collective or re.search(r"(?i)rank|world", ending.error.message)):
        return None
    kind = "port_in_use" if is_taken and "rank" not in str(changes).lower() else "environment"
    what = f"could not join its group: the script {' and '.join(changes)}"
    found = Finding(kind, Weight.CAUSE, what, launch.SETTINGS_ADVICE, certainty="likely")
    return blame(outcome, found, [outcome, *(w for w in outcomes if not w.failed)])


def _finished_early(early: Sequence[RankOutcome], outcomes: Sequence[RankOutcome]) -> Diagnosis:
    for each in early:
        record = survived.telling_error(each.facts, (w.facts for w in outcomes))
        if record and survived.has_ended_the_work(record, each.facts):
            cause = errors.finding_of(record.chain, Vitals())
            what = f"{survived.in_words(record)}, and finished while other ranks still needed it"
            found = Finding(
                cause.kind, Weight.CAUSE, what, survived.advice_for(record), "", "likely"
            )
            return replace(blame(each, found, outcomes), evidence=survived.traceback_of(record))
    waiters = [w for w in outcomes if not w.finished]
    ending = waiters[0].facts.ending if len(waiters) == 1 < len(early) else None
    if ending and ending.error.collective not in ("", "init_process_group"):
        others = ranks_in_words([w.rank for w in early])
        what = f"called {ending.error.collective} at {ending.place}, and {others} finished without"
        found = Finding(rules.TIMEOUT.kind, Weight.CAUSE, f"{what} calling it", _IN_STEP)
        return blame(waiters[0], found, outcomes)
    # One that has caught the loss of a peer has not finished first.
    origin = min(early, key=lambda w: any(e.error.collective for e in w.facts.errors))
    what = "finished while other ranks still needed it"
    return blame(origin, Finding(rules.TIMEOUT.kind, Weight.CAUSE, what, _IN_STEP), outcomes)


def _absentees(outcomes: Sequence[RankOutcome]) -> list[RankOutcome]:
    absent = [w for w in outcomes if not w.failed or w.finding.weight <= Weight.BARE]
    return [w for w in absent if not (w.stack and w.stack.waits_in)]


def _timed_out(waiter: RankOutcome, outcomes: Sequence[RankOutcome]) -> Diagnosis:
    absent, rule = _absentees(outcomes), rules.TIMEOUT
    absent = absent or [w for w in outcomes if not w.failed]  # in another collective
    taken = stacks.merge([w.stack for w in absent if w.stack and w.stack.frames])
    evidence, code = f"{taken}\n{shown(waiter)}".strip(), waiter.status.exit
    if len(absent) != 1:
        count = counted(sum(w.failed for w in outcomes), "rank")
        summary = f"{count} timed out in a collective, and no one rank is to blame."
        return Diagnosis(rule.kind, None, None, summary, evidence, rule.advice, code, "unsure")
    place = absent[0].stack.own_frame if absent[0].stack else None
    what = "never came to a collective, in which the others timed out"
    what = f"is at {place} and {what}" if place else what
    blamed = blame(absent[0], Finding(rule.kind, Weight.CAUSE, what, certainty="likely"), absent)
    evidence = f"{blamed.evidence}\n{evidence}".strip()
    return replace(blamed, evidence=evidence, advice=blamed.advice or rule.advice, exit_code=code)


def _recorded_mismatch(outcomes: Sequence[RankOutcome]) -> Mismatch | None:
    return find_mismatch({w.rank: w.facts.groups for w in outcomes})


def _of_mismatch(mismatch: Mismatch, outcomes: Sequence[RankOutcome]) -> Diagnosis:
    odd = next(w for w in outcomes if w.rank == mismatch.sides[-1][0])
    what = f"is out of step with its peers: {mismatch.description}"
    found = Finding("collective_mismatch", Weight.CAUSE, what, rules.MISMATCH.advice)
    found = found if mismatch.has_minority else replace(found, certainty="likely")
    return blame(odd, found, [w for w in outcomes if w is odd or not w.failed])


def _mismatched(origin: RankOutcome, outcomes: Sequence[RankOutcome]) -> Diagnosis:
    """The rank that notices a mismatch need not be the odd one."""
    if named := _named_minority(outcomes):
        return blame(named, origin.finding, outcomes)
    if mismatch := _recorded_mismatch(outcomes):
        return _of_mismatch(mismatch, outcomes)
    noticed = [w for w in outcomes if w.failed and w.finding.kind == origin.finding.kind]
    rest = [w for w in outcomes if w not in noticed]
    odd = rest[0] if len(rest) == 1 < len(noticed) else origin
    return blame(odd, replace(origin.finding, certainty="likely"), outcomes)


def _named_minority(outcomes: Sequence[RankOutcome]) -> RankOutcome | None:
    """Each complaint names two ranks that differ, so the odd one is in them all."""
    pairs = {
        frozenset([str(w.rank), *re.findall(r"(?i)\b(?:rank|process) (\d+)", w.finding.sign)][-2:])
        for w in outcomes
        if w.failed
    }
    named = Counter(rank for pair in pairs if len(pair) == 2 for rank in pair).most_common(2)
    if not named or named[0][1] == named[1][1]:
        return None
    return next((w for w in outcomes if w.rank == int(named[0][0])), None)
