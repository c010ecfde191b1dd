"""What one rank's end says, and the checks of that against what its node has measured."""

from dataclasses import dataclass, replace

from clustersession.diagnosis import rules
from clustersession.diagnosis.rules import Rule, Weight
from clustersession.model.sizes import size_in_words
from clustersession.model.snapshot import Certainty
from clustersession.model.vitals import Vitals

_LITTLE_SHARED_MEMORY = 256 << 20  # one batch can fill that between two measurements
LITTLE_ROOM = 1 << 30


@dataclass(frozen=True)
class Finding:
    kind: str
    weight: Weight
    what: str
    advice: str = ""
    sign: str = ""
    certainty: Certainty = "certain"


def of_rule(rule: Rule, sign: str = "", otherwise: str = "") -> Finding:
    what = rule.what or otherwise or f"ended with {sign[:300].rstrip('.')}"
    return Finding(rule.kind, rule.weight, what, rule.advice, sign)


def checked(found: Finding, vitals: Vitals, plainly: str) -> Finding:
    """`plainly` is what to say in place of a claim that the measurements refute."""
    is_told = "No space left" in found.sign or "quota exceeded" in found.sign  # by the kernel
    if found.kind == "bus_error":
        return _bus_error(found, vitals)
    if found.kind == "shm_full" and not is_told:
        if (vitals.shm_free or 0) >= LITTLE_ROOM:
            return Finding("exception", Weight.CAUSE, plainly, sign=found.sign)
        return replace(found, certainty="likely")
    if found.kind == "disk_full" and not is_told:
        if vitals.file_free is not None and vitals.file_free >= LITTLE_ROOM:
            what = f"could not write a file, on a disk with {size_in_words(vitals.file_free)} free"
            advice = "Look at your quota and at `ulimit -f`, with `clustersession shell`."
            return Finding("exception", Weight.CAUSE, f"{what}: it {plainly}", advice, found.sign)
        return replace(found, certainty="likely" if vitals.file_free is None else "certain")
    return found


def _bus_error(found: Finding, vitals: Vitals) -> Finding:
    if vitals.cut_file:
        what = f"had a bus error, since {vitals.cut_file} was cut short while it was mapped"
        advice = "Write a data file under another name, and rename it once it is whole."
        return replace(found, what=what, advice=advice)
    if vitals.shm_free is None:
        return replace(found, certainty="unsure")
    if vitals.shm_free < _LITTLE_SHARED_MEMORY:
        return replace(of_rule(rules.SHM_FULL, found.sign), certainty="likely")
    what = f"{found.what}, though /dev/shm has {size_in_words(vitals.shm_free)} free"
    return replace(found, what=what, certainty="likely")
