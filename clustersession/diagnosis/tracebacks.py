"""Reads what a rank wrote before it ended."""

import re

from clustersession.diagnosis.rules import SURVIVED

TRACEBACK = "Traceback (most recent call last):"
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|^\[rank\d+\]: ?", re.MULTILINE)
_CHAINED = re.compile(r"(direct cause of the following exception|another exception occurred):\s*$")
_RAISED = re.compile(r"^[\w.]*(Error|Exception)\b")
_LONGEST_LINE = 2000


def plain(text: str) -> str:
    return "\n".join(
        line[:_LONGEST_LINE] for line in _DECORATION.sub("", text).splitlines()
    ).strip()


def last_words(text: str, count: int) -> str:
    """Without the warnings."""
    kept = (line for line in text.splitlines() if _RAISED.match(line) or not SURVIVED.search(line))
    return "\n".join([line for line in kept if line.strip()][-count:])


def last_chain(text: str) -> list[str]:
    """The last traceback and those that led to it, innermost first."""
    parts = text.split(TRACEBACK)[1:]
    chain = parts[-1:]
    for part in reversed(parts[:-1]):
        # One exception can also quote another's traceback, as those of a DataLoader and Ray do.
        if not _CHAINED.search(part) and not re.search(r"(Original |Error.*: )$", part):
            break
        chain.insert(0, part)
    return chain


def headline(traceback: str) -> str:
    """An exception's type and message: what follows the indented frames."""
    found = re.search(r"^\S.*", traceback, re.MULTILINE | re.DOTALL)
    if found is None:
        return "an exception"
    first, _, rest = found[0].partition("\n")
    return f"{first}\n{last_words(rest, 1000)}".strip()
