"""Finds plain text that every match of a pattern holds, so that few other lines need be sent.

It reads only the simple parts of a pattern. Where it finds nothing, a search is just slower.
"""

import re

from clustersession.protocol.requests import Words

_MOST_WORDS = 16
_LONGEST = 64
# An escape, a character class, a count such as {2,3}, or one character.
_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{\d*,?\d*\}|.", re.DOTALL)
_LITERAL = re.compile(r"\\\W|[^\\.^$*+?{}\[\]|()]")
# Escapes that take arguments, comments and verbose mode change what the tokens after them mean.
_TOO_HARD = re.compile(r"\\[xuUN\d]|\(\?#|\(\?[a-zA-Z]*x")


def required_words(pattern: re.Pattern[str]) -> Words | None:
    source, any_case = pattern.pattern, bool(pattern.flags & re.IGNORECASE)
    if not isinstance(source, str) or pattern.flags & re.VERBOSE or _TOO_HARD.search(source):
        return None
    branches = _words_by_branch(source, any_case)
    if not all(branches) or len(branches) > _MOST_WORDS:
        return None
    if len(branches) == 1:
        return Words(tuple((word,) for word in branches[0][:_MOST_WORDS]), any_case)
    return Words((tuple(max(words, key=len) for words in branches),), any_case)


def _words_by_branch(source: str, any_case: bool) -> list[list[str]]:
    """The runs of plain characters outside all parentheses, for each side of a `|`."""
    branches, depth = [[""]], 0
    for token in _TOKEN.findall(source):
        words, letter = branches[-1], token[-1]
        depth += {"(": 1, ")": -1}.get(token, 0)
        can_compare = letter.isprintable() and (letter.isascii() or not any_case)
        if depth == 0 and token == "|":
            branches.append([""])
        elif depth == 0 and _LITERAL.fullmatch(token) and can_compare:
            words[-1] += letter
        else:
            if token[0] in "?*{":  # The character before it may be absent.
                words[-1] = words[-1][:-1]
            words.append("")
    return [[word[:_LONGEST] for word in words if word] for words in branches]
