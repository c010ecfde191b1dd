"""Which rank failed first, and which only lost their peer."""

import re
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from clustersession.diagnosis import rules, stacks, tracebacks
from clustersession.diagnosis.outcomes import Finding, RankOutcome
from clustersession.diagnosis.rules import Weight
from clustersession.model.sizes import size_in_words
from clustersession.model.snapshot import Diagnosis
from clustersession.model.vitals import Vitals
from clustersession.model.words import counted, who

_TAIL_LINES = 20
_LITTLE_ROOM = 1 << 30


def first_cause(outcomes: Sequence[RankOutcome], bystanders: int = 0) -> Diagnosis | None:
    """Blame a rank that failed for a reason of its own, given ranks in order of failure.

    `bystanders` are further ranks that are known to have only lost it.
    """
    origins = [w for w in outcomes if w.failed and not _was_left_behind(w, outcomes)]
    origin = min(origins, key=lambda w: w.finding.weight, default=None)
    if origin is None or origin.finding.weight > Weight.DOUBTFUL:
        return None
    found = origin.finding
    if found.weight == Weight.DOUBTFUL and len(list(_of_weight(found.weight, outcomes))) > 1:
        return None
    if found.kind == "collective_mismatch":
        origin = _minority(outcomes) or origin
    return _blame(origin, found, outcomes, bystanders)


def last_resort(outcomes: Sequence[RankOutcome]) -> Diagnosis:
    """What can be said when no rank has failed for a reason of its own."""
    if cut_off := next(_of_weight(Weight.NETWORK, outcomes), None):
        return _blame(cut_off, cut_off.finding, outcomes)
    if early := next((w for w in outcomes if w.status.exit == 0), None):
        what = "finished while other ranks still needed it"
        advice = "Make sure that every rank runs the same number of steps and collectives."
        return _blame(early, Finding(rules.TIMEOUT.kind, Weight.CAUSE, what, advice), outcomes)
    if waiter := next(_of_weight(Weight.TIMEOUT, outcomes), None):
        return _timed_out(waiter, outcomes)
    first = next(w for w in outcomes if w.failed)
    summary = "The ranks lost contact with each other, and none of them shows a cause."
    if len(outcomes) == 1:
        summary = f"{who(first.rank, first.role)} {first.finding.what}; nothing shows why."
    return Diagnosis("unknown", None, None, summary, _evidence(first))


def is_plain_to_see(outcomes: Sequence[RankOutcome]) -> bool:
    """Whether what `last_resort` says now would hardly change by waiting."""
    if any(w.status.exit == 0 for w in outcomes) or any(_of_weight(Weight.NETWORK, outcomes)):
        return all(w.failed or w.status.exit == 0 or w.stack for w in outcomes)
    return any(_of_weight(Weight.TIMEOUT, outcomes)) and len(_absentees(outcomes)) == 1


def of_lost_node(node: str, rank: int | None, message: str, bystanders: int) -> Diagnosis:
    """The message has the provider's words."""
    match = rules.rule_for(message)
    fact = match[0] if match and match[0].weight == Weight.FACT else None
    kind = fact.kind if fact else "network" if "reach each other" in message else "node_lost"
    summary = message + _victims_in_words(bystanders, bystanders)
    return Diagnosis(kind, rank, node, summary, advice=fact.advice if fact else "")


def of_failed_collective(error: str) -> Diagnosis:
    summary = "A collective failed although every rank is alive."
    advice = "Check that all ranks call the same collectives, and the network between the nodes."
    if (match := rules.rule_for(error)) and match[0].weight < Weight.ECHO:
        return Diagnosis(match[0].kind, None, None, summary, error, match[0].advice)
    return Diagnosis("unknown", None, None, summary, error, advice)


def _of_weight(weight: Weight, outcomes: Sequence[RankOutcome]) -> Iterator[RankOutcome]:
    return (w for w in outcomes if w.failed and w.finding.weight == weight)


def _was_left_behind(outcome: RankOutcome, outcomes: Sequence[RankOutcome]) -> bool:
    """A rank that was ended after its peers had timed out did not fail by that."""
    is_ended = outcome.finding.kind == "killed" and outcome.signal == signal.SIGTERM
    return is_ended and any(_of_weight(Weight.TIMEOUT, outcomes[: outcomes.index(outcome)]))


def _absentees(outcomes: Sequence[RankOutcome]) -> list[RankOutcome]:
    absent = [w for w in outcomes if not w.failed or w.finding.weight <= Weight.BARE]
    return [w for w in absent if not (w.stack and w.stack.waits_in)]


def _timed_out(waiter: RankOutcome, outcomes: Sequence[RankOutcome]) -> Diagnosis:
    absent, rule = _absentees(outcomes), rules.TIMEOUT
    absent = absent or [w for w in outcomes if not w.failed]  # in another collective
    taken = stacks.merge([w.stack for w in absent if w.stack and w.stack.frames])
    evidence = f"{taken}\n{_evidence(waiter)}".strip()
    if len(absent) != 1:
        count = counted(sum(w.failed for w in outcomes), "rank")
        summary = f"{count} timed out in a collective, and no one rank is to blame."
        return Diagnosis(rule.kind, None, None, summary, evidence, rule.advice, waiter.status.exit)
    place = absent[0].stack.own_frame if absent[0].stack else None
    what = "never came to a collective, in which the others timed out"
    found = Finding(rule.kind, Weight.CAUSE, f"is at {place} and {what}" if place else what)
    blamed = _blame(absent[0], found, absent)
    return replace(blamed, evidence=evidence, advice=rule.advice, exit_code=waiter.status.exit)


def _minority(outcomes: Sequence[RankOutcome]) -> RankOutcome | None:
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


def _blame(
    origin: RankOutcome, found: Finding, outcomes: Sequence[RankOutcome], bystanders: int = 0
) -> Diagnosis:
    memory = origin.status.vitals.memory if origin.status.vitals else None
    figures = f" ({memory})" if found.kind == "host_oom" and memory and memory.is_telling else ""
    failed = [w for w in outcomes if w is not origin and w.failed]
    victims = sum(w.finding.weight > Weight.BARE for w in failed)
    alike = sum((w.finding.kind, w.finding.what) == (found.kind, found.what) for w in failed)
    summary = f"{who(origin.rank, origin.role)} on {origin.node} {found.what}{figures}."
    if alike and found.weight <= Weight.BARE and found.kind != "collective_mismatch":
        summary += f" The same goes for {counted(alike, 'other rank')}."
    summary += _victims_in_words(victims + bystanders, len(outcomes) - 1 + bystanders)
    rank, code = origin.rank if origin.rank >= 0 else None, origin.status.exit
    return Diagnosis(found.kind, rank, origin.node, summary, _evidence(origin), found.advice, code)


def _victims_in_words(victims: int, others: int) -> str:
    if not victims:
        return ""
    if victims < others:
        return f" {counted(victims, 'other rank')} only lost a peer."
    who = "rank only lost its" if victims == 1 else f"{victims} ranks only lost their"
    return f" The other {who} peer."


def _evidence(outcome: RankOutcome) -> str:
    chain = tracebacks.last_chain(outcome.text) if not outcome.signal else []
    text = "".join(
        tracebacks.TRACEBACK + part for part in chain if tracebacks.TRACEBACK in outcome.text
    )
    text = text or "\n".join(outcome.text.splitlines()[-_TAIL_LINES:])
    sign = outcome.finding.sign if outcome.failed else ""
    vitals = _vitals_in_words(outcome.status.vitals or Vitals())
    parts = [*vitals, "" if sign in text else sign, text]
    return "\n".join(filter(None, parts))


def _vitals_in_words(vitals: Vitals) -> Iterator[str]:
    sizes = {"memory": vitals.rss_bytes, "GPU memory": vitals.gpu_memory_bytes}
    load = [f"{size_in_words(size)} of {name}" for name, size in sizes.items() if size]
    if load and vitals.cpu_percent is not None:
        yield f"Just before, it used {vitals.cpu_percent:.0f}% CPU and {' and '.join(load)}."
    if vitals.oom_killed:
        yield "The host's kernel had just killed a process for memory."
    for place, free in (("the job's folder", vitals.disk_free), ("/dev/shm", vitals.shm_free)):
        if free is not None and free < _LITTLE_ROOM:
            yield f"There is {size_in_words(free)} free in {place}."
    yield vitals.crash
