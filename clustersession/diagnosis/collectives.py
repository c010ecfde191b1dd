"""Compares the ranks' flight recorders, to find the collective on which they are out of step."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from clustersession.model.frames import Collective, GroupProgress
from clustersession.model.stacks import Stack
from clustersession.model.words import ranks_in_words

# Only these need the same input on every rank. A gather or an all-to-all may be uneven.
_SAME_INPUTS = re.compile(r"all_?reduce|broadcast|reduce$|all_gather$")
_Members = dict[int, GroupProgress]  # by rank


class Mismatch(NamedTuple):
    sides: tuple[tuple[int, ...], ...]  # the ranks that agree; the odd ones come last
    description: str

    @property
    def has_minority(self) -> bool:
        return len(self.sides[-1]) < len(self.sides[-2])


class CollectiveFault(NamedTuple):
    culprit: Stack
    description: str
    is_mismatch: bool  # otherwise the culprit has not arrived, and may only be slow


def find_fault(stacks: Sequence[Stack]) -> CollectiveFault | None:
    """The collective that differs between ranks, or else the rank that NCCL waits for."""
    by_rank = {stack.rank: stack for stack in stacks}
    recorded = {s.rank: s.nccl_groups or s.facts.groups for s in stacks if not s.role}
    is_waiting = any(group.pending for groups in recorded.values() for group in groups)
    if is_waiting and (mismatch := find_mismatch(recorded)):
        return CollectiveFault(by_rank[mismatch.sides[-1][0]], mismatch.description, True)
    groups = _by_group({stack.rank: stack.nccl_groups for stack in stacks})
    faults = [fault for members in groups if (fault := _absence(members, by_rank))]
    # A rank that itself waits in another group is absent only as a consequence.
    return min(faults, key=lambda fault: bool(fault.culprit.pending), default=None)


def find_mismatch(recorded: Mapping[int, Sequence[GroupProgress]]) -> Mismatch | None:
    """Among the collectives at which some rank has stopped. Of equal sides, the larger is odd."""
    for members in _by_group(recorded):
        stops = {p.pending.number if p.pending else p.enqueued for p in members.values()}
        for number in sorted(stops):
            calls = {r: c for r, p in members.items() for c in p.nearby if c.number == number}
            alike: dict[object, list[int]] = defaultdict(list)
            for rank, call in calls.items():
                alike[_essence(call)].append(rank)
            if len(alike) > 1:
                sides = sorted(alike.values(), key=lambda s: (-len(s), calls[s[0]].elements))
                said = (f"{_signature(calls[s[0]])} on {ranks_in_words(s)}" for s in sides[:4])
                description = f"{_name(number, members)} is {', but '.join(said)}"
                return Mismatch(tuple(map(tuple, sides)), description)
    return None


def _by_group(recorded: Mapping[int, Sequence[GroupProgress]]) -> list[_Members]:
    groups: dict[str, _Members] = defaultdict(dict)
    for rank in sorted(recorded):
        for progress in recorded[rank]:
            groups[progress.name][rank] = progress
    return list(groups.values())


def _absence(members: _Members, stacks: Mapping[int, Stack]) -> CollectiveFault | None:
    pending = [progress.pending for progress in members.values() if progress.pending]
    awaited = min(pending, key=lambda collective: collective.number, default=None)
    absent = [rank for rank, p in members.items() if awaited and p.enqueued < awaited.number]
    if not absent or awaited is None:
        return None
    verb = "has" if len(absent) == 1 else "have"
    name = _name(awaited.number, members)
    description = f"{ranks_in_words(absent)} {verb} not reached {name}, {_signature(awaited)}"
    return CollectiveFault(stacks[absent[0]], description, False)


def _essence(call: Collective) -> object:
    """What must be equal. Shapes may differ, as long as their sizes do not."""
    if not _SAME_INPUTS.match(call.kind):
        return call.kind
    return call.kind, call.inputs.partition("[")[0], call.elements or call.inputs


def _signature(collective: Collective) -> str:
    if collective.inputs and _SAME_INPUTS.match(collective.kind):
        return f"{collective.kind} of {collective.inputs}"
    return collective.kind


def _name(number: int, members: _Members) -> str:
    group = next(iter(members.values())).name
    return f"collective {number}" + ("" if group in ("0", "") else f" of process group {group}")
