"""Explains a hang in NCCL from the ranks' flight recorders."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from clustersession.model.stacks import Collective, GroupProgress, Stack
from clustersession.model.words import ranks_in_words

# Only these need the same input on every rank. A gather or an all-to-all may be uneven.
_SAME_INPUTS = re.compile(r"all_?reduce|broadcast|reduce$")
_Member = tuple[Stack, GroupProgress]


class CollectiveFault(NamedTuple):
    culprit: Stack
    description: str
    is_mismatch: bool  # otherwise the culprit has not arrived, and may only be slow


def find_fault(stacks: Sequence[Stack]) -> CollectiveFault | None:
    """The collective that differs between ranks, or else the rank that the others wait for."""
    groups: dict[str, list[_Member]] = defaultdict(list)
    for stack in sorted(stacks, key=lambda stack: stack.rank):
        for progress in stack.nccl_groups:
            groups[progress.name].append((stack, progress))
    faults = [
        fault
        for members in groups.values()
        if any(progress.pending for _, progress in members)
        and (fault := _mismatch(members) or _absence(members))
    ]
    # A rank that itself waits in another group is absent only as a consequence.
    faults.sort(key=lambda fault: (not fault.is_mismatch, bool(fault.culprit.pending)))
    return faults[0] if faults else None


def _mismatch(members: list[_Member]) -> CollectiveFault | None:
    calls: dict[int, dict[str, list[Stack]]] = defaultdict(lambda: defaultdict(list))
    for stack, progress in members:
        for collective in {each.number: each for each in progress.nearby}.values():
            calls[collective.number][_signature(collective)].append(stack)
    for number, callers in sorted(calls.items()):
        if len(callers) > 1:
            sides = sorted(callers.items(), key=lambda side: -len(side[1]))
            said = ", but ".join(f"{call} on {_who(stacks)}" for call, stacks in sides)
            return CollectiveFault(sides[-1][1][0], f"{_name(number, members)} is {said}", True)
    return None


def _absence(members: list[_Member]) -> CollectiveFault | None:
    pending = [progress.pending for _, progress in members if progress.pending]
    awaited = min(pending, key=lambda collective: collective.number)
    absent = [stack for stack, progress in members if progress.enqueued < awaited.number]
    if not absent:
        return None
    verb = "has" if len(absent) == 1 else "have"
    name = _name(awaited.number, members)
    description = f"{_who(absent)} {verb} not reached {name}, {_signature(awaited)}"
    return CollectiveFault(absent[0], description, False)


def _signature(collective: Collective) -> str:
    if collective.inputs and _SAME_INPUTS.match(collective.kind):
        return f"{collective.kind} of {collective.inputs}"
    return collective.kind


def _name(number: int, members: list[_Member]) -> str:
    group = members[0][1].name
    return f"collective {number}" + ("" if group == "0" else f" of process group {group}")


def _who(stacks: Sequence[Stack]) -> str:
    return ranks_in_words([stack.rank for stack in stacks])
