"""Finds plain text that every match of a pattern holds, so that few other lines need be sent."""

import re
from collections.abc import Iterator
from typing import Any

from clustersession.protocol.requests import Words

_MOST_WORDS = 16
_LONGEST = 64
Group = tuple[str, ...]


def needed_words(pattern: re.Pattern[str]) -> Words | None:
    any_case = bool(pattern.flags & re.IGNORECASE)
    try:
        # Python's own parser is private. Without it, a search is only slower.
        tree = re._parser.parse(pattern.pattern, pattern.flags)  # type: ignore[attr-defined]
        found = sorted(_groups(tree, any_case), key=_rarity, reverse=True)
    except (AttributeError, TypeError, ValueError):
        return None
    groups: list[Group] = []
    for group in found:
        if sum(map(len, groups)) + len(group) <= _MOST_WORDS:
            groups.append(group)
    return Words(tuple(groups), any_case) if groups else None


def _groups(sequence: Any, any_case: bool) -> Iterator[Group]:
    word = ""
    for operation, value in [*sequence, ("END", sequence)]:
        kind = str(operation)
        if kind == "LITERAL" and _is_plain(chr(value), any_case):
            word += chr(value)
            continue
        if word:
            yield (word[:_LONGEST],)
        word = ""
        if kind == "SUBPATTERN" and not value[1] & re.IGNORECASE:
            yield from _groups(value[3], any_case)
        elif kind in ("MAX_REPEAT", "MIN_REPEAT") and value[0] > 0:
            yield from _groups(value[2], any_case)
        elif kind == "BRANCH":
            best = [max(_groups(branch, any_case), key=_rarity, default=()) for branch in value[1]]
            if all(best):
                yield tuple(each for group in best for each in group)


def _is_plain(letter: str, any_case: bool) -> bool:
    return letter.isprintable() and (letter.isascii() or not any_case)


def _rarity(group: Group) -> int:
    return min(map(len, group))
