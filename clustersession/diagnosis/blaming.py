"""Puts a cause into words, with the evidence for it."""

from collections.abc import Iterator, Sequence

from clustersession.diagnosis import launch, survived, tracebacks
from clustersession.diagnosis.findings import LITTLE_ROOM, Finding
from clustersession.diagnosis.outcomes import RankOutcome
from clustersession.diagnosis.rules import Weight
from clustersession.model.evidence import ErrorRecord
from clustersession.model.sizes import size_in_words
from clustersession.model.snapshot import Diagnosis
from clustersession.model.vitals import Vitals
from clustersession.model.words import counted, who

_TAIL_LINES = 20
_JUST_BEFORE_SECONDS = 5.0
_OF_SOFTWARE = ("exception", "import_error", "segfault", "collective_mismatch", "version_mismatch")


def blame(
    origin: RankOutcome, found: Finding, outcomes: Sequence[RankOutcome], bystanders: int = 0
) -> Diagnosis:
    memory = origin.status.vitals.memory if origin.status.vitals else None
    figures = f" ({memory})" if found.kind == "host_oom" and memory and memory.is_telling else ""
    failed = [w for w in outcomes if w is not origin and w.failed]
    alike = [w for w in failed if (w.finding.kind, w.finding.what) == (found.kind, found.what)]
    victims = sum(w.finding.weight > Weight.BARE for w in failed)
    sentences = [f"{who(origin.rank, origin.role)} on {origin.node} {found.what}{figures}."]
    if earlier := _earlier_error(origin, found, outcomes):
        sentences.append(f"Before that it {survived.in_words(earlier)}.")
    if alike and found.weight <= Weight.BARE and found.kind != "collective_mismatch":
        sentences.append(f"The same goes for {counted(len(alike), 'other rank')}.")
    if found.kind == "duplicate_gpu" and origin.facts.changes:
        sentences.append(f"Its script {' and '.join(origin.facts.changes)}.")
    if found.kind in _OF_SOFTWARE:
        sentences += _about_software(origin, found, [w for w in outcomes if w not in alike])
    summary = " ".join(filter(None, sentences))
    summary += victims_in_words(victims + bystanders, len(outcomes) - 1 + bystanders)
    evidence = f"{survived.traceback_of(earlier) if earlier else ''}\n{shown(origin)}".strip("\n")
    advice = found.advice or (survived.advice_for(earlier) if earlier else "")
    rank, code = origin.rank if origin.rank >= 0 else None, origin.status.exit
    return Diagnosis(
        found.kind, rank, origin.node, summary, evidence, advice, code, found.certainty
    )


def victims_in_words(victims: int, others: int) -> str:
    if not victims:
        return ""
    if victims < others:
        return f" {counted(victims, 'other rank')} only lost a peer."
    who = "rank only lost its" if victims == 1 else f"{victims} ranks only lost their"
    return f" The other {who} peer."


def shown(outcome: RankOutcome) -> str:
    """The rank's load, and its traceback or last lines."""
    chain = tracebacks.last_chain(outcome.text) if not outcome.signal else []
    text = "".join(
        tracebacks.TRACEBACK + part for part in chain if tracebacks.TRACEBACK in outcome.text
    )
    if not text and (ending := outcome.facts.ending):
        text = survived.traceback_of(ending)
    text = tracebacks.without_our_frames(text) or "\n".join(
        outcome.text.splitlines()[-_TAIL_LINES:]
    )
    sign = outcome.finding.sign if outcome.failed else ""
    vitals = _vitals_in_words(outcome.status.vitals or Vitals())
    is_shown = sign.partition(": ")[2] in text and (": " in sign or sign in text)
    return "\n".join(filter(None, [*vitals, "" if is_shown else sign, text]))


def _earlier_error(
    origin: RankOutcome, found: Finding, outcomes: Sequence[RankOutcome]
) -> ErrorRecord | None:
    """One that the rank survived, and that may have led to its end."""
    facts = origin.facts
    record = survived.telling_error(facts, (w.facts for w in outcomes))
    if record is None or record is facts.ending or str(record.error) in found.what:
        return None
    if record.fate == "child" and found.kind in ("bus_error", "shm_full", "segfault", "killed"):
        return None
    if (
        facts.ending
        and record.error.frames
        and any(record.error.frames[-1:] == e.frames[-1:] for e in facts.ending.chain)
    ):
        return None
    if survived.is_unattended(record) or not origin.failed or found.kind == "collective_mismatch":
        return record
    return record if facts.time - record.time < _JUST_BEFORE_SECONDS else None


def _about_software(
    origin: RankOutcome, found: Finding, unlike: Sequence[RankOutcome]
) -> Iterator[str]:
    own = origin.facts.software
    healthy = {w.node: w.facts.software for w in unlike if w.node != origin.node}
    if found.kind == "import_error" and own.python:
        has = (
            f", and {node} has {name} {version}"
            for node, theirs in healthy.items()
            for name, version in theirs.packages
            if f"No module named '{name}'" in found.what
        )
        yield f"Its Python is {own.python}{next(has, '')}."
    yield launch.software_in_words(own, origin.node, healthy)


def _vitals_in_words(vitals: Vitals) -> Iterator[str]:
    sizes = {"memory": vitals.rss_bytes, "GPU memory": vitals.gpu_memory_bytes}
    load = [f"{size_in_words(size)} of {name}" for name, size in sizes.items() if size]
    if load and vitals.cpu_percent is not None:
        yield f"Just before, it used {vitals.cpu_percent:.0f}% CPU and {' and '.join(load)}."
    if vitals.oom_killed:
        yield "The host's kernel had just killed a process for memory."
    for place, free in (("the job's folder", vitals.disk_free), ("/dev/shm", vitals.shm_free)):
        if free is not None and free < LITTLE_ROOM:
            yield f"There is {size_in_words(free)} free in {place}."
    yield vitals.crash
