"""Merges equal stacks, and finds the rank that differs."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from clustersession.diagnosis.collectives import find_fault
from clustersession.diagnosis.survived import telling_error
from clustersession.model.frames import Frame, listed
from clustersession.model.stacks import Stack
from clustersession.model.words import counted, ranks_in_words

_MOST_NAMED = 4  # groups in a sentence, or roles in a heading


class StackGroup(NamedTuple):
    members: tuple[Stack, ...]

    @property
    def ranks(self) -> list[int]:
        return [stack.rank for stack in self.members]

    @property
    def frames(self) -> tuple[Frame, ...]:
        return self.members[0].frames

    @property
    def who(self) -> str:
        roles = list(dict.fromkeys(stack.role for stack in self.members if stack.role))
        if not roles:
            return ranks_in_words(self.ranks)
        return ", ".join(roles) if len(roles) <= _MOST_NAMED else f"{len(self.members)} processes"

    def __str__(self) -> str:
        nodes = list(dict.fromkeys(stack.node for stack in self.members))
        where = ", ".join(nodes) if len(nodes) <= _MOST_NAMED else counted(len(nodes), "node")
        absence = self.members[0].absence or "It is in no code of yours."
        return "\n".join([f"{self.who} on {where}:", *(listed(self.frames) or [f"  {absence}"])])


class Stacks(str):
    """The stacks as text. Each of `groups` has its `ranks` and `frames`, the largest first."""

    groups: tuple[StackGroup, ...] = ()

    def __repr__(self) -> str:
        return str(self)


def merge(stacks: Sequence[Stack]) -> Stacks:
    groups = _grouped((stack, (stack.frames, stack.absence)) for stack in stacks)
    merged = Stacks("\n".join(map(str, groups)))
    merged.groups = tuple(groups)
    return merged


def places(stacks: Sequence[Stack]) -> list[StackGroup]:
    """The ranks, grouped by the line of the user's code that they are at."""
    return _grouped(
        (stack, (stack.waits_in, stack.own_frame, stack.has_finished)) for stack in stacks
    )


def find_outlier(stacks: Sequence[Stack], busy: Collection[int] = ()) -> Stack | None:
    """The first rank that the others wait for, or None if no rank stands out."""
    known = [stack for stack in stacks if stack.frames and stack.role != "driver"]
    if raising := [stack for stack in known if stack.handling and stack.waits_in]:
        return raising[0]
    if fault := find_fault(stacks):
        return fault.culprit
    free = [stack for stack in known if not stack.waits_in]
    gone = [stack for stack in stacks if not stack.frames and stack.role != "driver"]
    if len(free) < len(known) and (absent := free or gone):
        everyone = [stack.facts for stack in stacks]
        return min(absent, key=lambda stack: telling_error(stack.facts, everyone) is None)
    if len(known) == 1 and gone and all(stack.has_finished for stack in gone):
        return known[0]
    groups = places(known)
    if len(groups) > 1 and len(groups[-1].members) < len(groups[-2].members):
        return groups[-1].members[0]
    idle = [group for group in groups if not any(rank in busy for rank in group.ranks)]
    if len(groups) > len(idle) == 1:  # ranks that wait in MPI spin
        return idle[0].members[0]
    counts = [
        stack.collectives for stack in known if stack.collectives is not None and not stack.role
    ]
    if counts and 2 * counts.count(min(counts)) <= len(counts):
        return next(stack for stack in known if stack.collectives == min(counts))
    return None


def in_words(stacks: Sequence[Stack]) -> str:
    """Such as: 3 ranks wait in all_reduce; rank 2 is at data.py:41."""
    groups, odd = places(stacks), find_outlier(stacks)
    groups.sort(key=lambda group: odd in group.members)
    return "; ".join(
        _place_in_words(g, odd in g.members, len(stacks)) for g in groups[-_MOST_NAMED:]
    )


def _place_in_words(group: StackGroup, is_odd: bool, total: int) -> str:
    first, count = group.members[0], len(group.members)
    who = group.who if is_odd or count == 1 or first.role else counted(count, "rank")
    who = f"all {who}" if count == total > 1 and not first.role else who
    if first.has_finished:
        return f"{who} {'has' if count == 1 else 'have'} finished"
    if not first.frames:
        return f"{who} {'shows' if count == 1 else 'show'} no stack"
    if first.frames[0].function == "_shutdown":  # of `threading`
        return f"{who} cannot exit, for a thread that has not ended"
    place = f" at {first.own_frame}" if first.own_frame else ""
    if first.waits_in:
        return f"{who} {'waits' if count == 1 else 'wait'} in {first.waits_in}{place}"
    return f"{who} {'is' if count == 1 else 'are'}{place or ' in no code of yours'}"


def _grouped(keyed: Iterable[tuple[Stack, object]]) -> list[StackGroup]:
    alike: dict[object, list[Stack]] = {}
    for stack, key in sorted(keyed, key=lambda pair: pair[0].rank):
        alike.setdefault(key, []).append(stack)
    return sorted(
        (StackGroup(tuple(each)) for each in alike.values()), key=lambda g: -len(g.members)
    )
