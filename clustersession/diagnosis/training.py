"""Training that goes wrong without a crash."""

from collections.abc import Sequence

from clustersession.diagnosis.outcomes import RankOutcome
from clustersession.model.evidence import NotFinite
from clustersession.model.snapshot import Diagnosis
from clustersession.model.words import ranks_in_words

_ORDER = ("loss", "gradient", "update")
_ADVICE = {
    "loss": "Look at that rank's batch in that step. `job.history()` shows whether the loss rose.",
    "gradient": "Look for a root, a logarithm or a division at zero, in that rank's batch.",
    "update": "Look at what changes the gradients between backward() and step(), such as clipping.",
}
_ADVICE_FOR_ALL = "Lower the learning rate or clip the gradients, and resume from before that step."


def not_finite(ranks: Sequence[RankOutcome]) -> Diagnosis | None:
    """The earliest step, and in it the earliest stage: one rank's NaN reaches all with the next."""
    said = [(r, r.status.training.not_finite) for r in ranks if r.status.training]
    found = [(rank, fact) for rank, fact in said if fact]
    if not found:
        return None
    usual = next((fact.offset for _, fact in found if fact.offset is not None), 0)

    def moment(fact: NotFinite) -> tuple[int, int]:
        return fact.step + (usual if fact.offset is None else fact.offset), _ORDER.index(fact.what)

    origin, fact = min(found, key=lambda pair: (moment(pair[1]), pair[0].rank))
    alike = [rank.rank for rank, other in found if moment(other) == moment(fact)]
    what = "gradient at the update" if fact.what == "update" else fact.what
    step = f"at step {moment(fact)[0]}"
    if len(alike) == 1:
        summary = f"Rank {origin.rank} on {origin.node} was the first with a {what} of {fact.value}"
        advice = _ADVICE[fact.what]
        return Diagnosis("not_finite", origin.rank, origin.node, f"{summary}, {step}.", "", advice)
    summary = f"The {what} became {fact.value} {step}, on {ranks_in_words(alike)} at once."
    advice = _ADVICE["update"] if fact.what == "update" else _ADVICE_FOR_ALL
    return Diagnosis("not_finite", None, None, summary, advice=advice)


def separate_copies(ranks: Sequence[RankOutcome]) -> Diagnosis | None:
    ways = {rank.status.training.alone if rank.status.training else "" for rank in ranks}
    if len(ranks) < 2 or "" in ways:
        return None
    if "no_group" in ways:
        why = "never formed a process group together"
        advice = "Call init_process_group() and wrap the model in DDP, or use cs.elastic.Loop."
    else:
        why = "have a process group, but exchange nothing between their steps"
        advice = "Wrap the model in DDP, and call the wrapper and not its `module`."
    summary = f"The {len(ranks)} ranks {why}, so each trains a separate copy of the model."
    advice += " If that is meant, as in a sweep, nothing is wrong."
    return Diagnosis("separate_copies", None, None, summary, advice=advice)
