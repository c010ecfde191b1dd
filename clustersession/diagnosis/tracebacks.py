"""Reads what a rank wrote before it ended."""

import re

from clustersession.diagnosis.rules import PROGRESS, SURVIVED

TRACEBACK = "Traceback (most recent call last):"
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|^\[rank\d+\]: ?", re.MULTILINE)
_NATIVE_FRAME = r"frame #\d+|Exception raised from|\[\S+\] \[ ?\d+\] /|<omitting python frames>"
_IGNORED = rf"Exception ignored .*\n{re.escape(TRACEBACK)}\n(?:[ \t].*\n)*"  # while it exits
_NOISE = re.compile(rf"^(?:{_NATIVE_FRAME}|{_IGNORED}).*\n?", re.MULTILINE)
_CHAINED = re.compile(r"(direct cause of the following exception|another exception occurred):\s*$")
_QUOTING = re.compile(r"(Original |Error.*: )$")  # as a DataLoader's and Ray's exceptions do
_RAISED = re.compile(r"^[\w.]*(Error|Exception)\b|what\(\):")
_WITHOUT_HEADER = re.compile(r"^[\w.]+Error: .*\s*\Z", re.MULTILINE)  # a SyntaxError, or rich's
_LONGEST_LINE = 2000


def plain(text: str) -> str:
    lines = (line[:_LONGEST_LINE] for line in _DECORATION.sub("", text).splitlines())
    return _NOISE.sub("", "\n".join(lines)).strip("\n")


def last_words(text: str, count: int) -> str:
    """The last lines, without warnings and without all that precedes the last sign of work."""
    kept: list[str] = []
    for line in text.splitlines():
        if PROGRESS.search(line):
            kept = []
        elif _RAISED.search(line) or (line.strip() and not SURVIVED.search(line)):
            kept.append(line)
    return "\n".join(kept[-count:])


def last_chain(text: str) -> list[str]:
    """The last traceback and those that led to it, innermost first."""
    parts = text.split(TRACEBACK)[1:]
    if not parts and (bare := _WITHOUT_HEADER.search(text)):
        return [f"\n{bare[0]}"]
    if len(parts) > 1 and "ChildFailedError" in parts[-1]:  # torchrun's, after that of its child
        parts.pop()
    chain = parts[-1:]
    for part in reversed(parts[:-1]):
        if not _CHAINED.search(part) and not _QUOTING.search(part):
            break
        chain.insert(0, part)
    return chain


def is_outlived(traceback: str) -> bool:
    """Whether the rank went on working after it."""
    return any(map(PROGRESS.search, traceback.splitlines()))


def headline(traceback: str) -> str:
    """An exception's type and message: what follows the indented frames."""
    found = re.search(r"^\S.*", traceback, re.MULTILINE | re.DOTALL)
    if found is None:
        return "an exception"
    first, _, rest = found[0].partition("\n")
    return f"{first}\n{last_words(rest, 1000)}".strip()
