"""Reads what a rank wrote before it ended."""

import re

from clustersession.diagnosis.rules import PROGRESS, SURVIVED
from clustersession.model.evidence import RaisedError
from clustersession.model.frames import Frame

TRACEBACK = "Traceback (most recent call last):"
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|^\[rank\d+\]: ?", re.MULTILINE)
_NATIVE_FRAME = r"frame #\d+|Exception raised from|\[\S+\] \[ ?\d+\] /|<omitting python frames>"
_IGNORED = rf"Exception ignored .*\n{re.escape(TRACEBACK)}\n(?:[ \t].*\n)*"  # while it exits
_NOISE = re.compile(rf"^(?:{_NATIVE_FRAME}|{_IGNORED}).*\n?", re.MULTILINE)
_CHAINED = re.compile(r"(direct cause of the following exception|another exception occurred):\s*$")
_QUOTING = re.compile(r"(Original |Error.*: )$")  # as a DataLoader's and Ray's exceptions do
_RAISED = re.compile(r"^[\w.]*(Error|Exception)\b|what\(\):")
_WITHOUT_HEADER = re.compile(r"^[\w.]+Error: .*\s*\Z", re.MULTILINE)  # a SyntaxError, or rich's
_FRAME = re.compile(r'^ +File "(.*)", line (\d+)(?:, in (.*))?\n(?:    .*\n)*', re.MULTILINE)
_HEADLINE = re.compile(r"([A-Za-z_][\w.]*(?:\(\w+\))?)(?:: ?(.*)|\n.*|$)", re.DOTALL)
_ERRNO = re.compile(r"\[Errno (\d+)\][^'\n]*(?:'(.*?)')?")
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


def parse(traceback: str) -> RaisedError:
    """The frames, and the type and message that follow them."""
    text = _DECORATION.sub("", traceback)
    found = list(_FRAME.finditer(text))
    frames = tuple(Frame(each[1], int(each[2]), each[3] or "") for each in found)
    rest = re.search(r"^\S.*", text[found[-1].end() if found else 0 :], re.MULTILINE | re.DOTALL)
    first, _, others = (rest[0] if rest else "").partition("\n")
    headline = f"{first}\n{last_words(others, 1000)}".strip()
    named = _HEADLINE.fullmatch(headline)
    kind, message = (named[1], named[2] or "") if named else ("", headline)
    number = _ERRNO.match(message)
    errno, subject = (int(number[1]), number[2] or "") if number else (None, "")
    return RaisedError(kind, message, frames, (), errno, subject, "direct cause of" in others)


def without_our_frames(text: str) -> str:
    return _FRAME.sub(lambda found: "" if Frame(found[1], 0, "").is_ours else found[0], text)
