"""Takes secrets out of text that is to be sent to somebody else."""

import itertools
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import quote

HIDDEN = "[hidden]"
_CONCEALED = "\0concealed "  # no variable can hold a NUL
_KEYWORD = r"token(?!s|iz)|secret|passw(?:or)?d|passphrase|credential|api[_-]?key|[_-]key\b|auth\b"
_NAME = rf"(?<![\w.-])[\w.-]{{0,60}}?(?:{_KEYWORD})[\w.-]{{0,30}}"
_SHAPES = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z)"
    r"|\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AIza)[\w-]{16,}"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+",
    re.DOTALL,
)
_AFTER = re.compile(
    rf"(Authorization[\"']?: *(?:\w+ +)?|\bBearer +|{_NAME}[\"']? *[=:] *|(?=--){_NAME} +"
    r"|[?&](?:sig|signature|X-Amz-Signature)=)(?:\"[^\"\n]*\"|'[^'\n]*'|[^\s\"',&]+)",
    re.IGNORECASE,
)
_IN_URL = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_SECRET_NAME = re.compile("token|secret|pass|credential|key|auth|cookie", re.IGNORECASE)
_SHORTEST = 4
_LONG = 8
_RECOGNISABLE = 12  # this much of a value's beginning, where a line was cut short
_PATH = re.compile(r"/[\w./:@-]*")
_BASE64 = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[A-Za-z\d/]{20,}")


class Redactor:
    def __init__(self, given: Mapping[str, str], around: Mapping[str, str]) -> None:
        """`given` are the variables that the user passed us, as they are or as `conceal` left them.
        Of those `around` the process, only the ones whose names suggest a secret count.
        """
        concealed = [value for value in given.values() if value.startswith(_CONCEALED)]
        self._marks = [_Mark(*mark) for v in concealed for mark in json.loads(v[len(_CONCEALED) :])]
        known = [(name, value) for name, value in given.items() if value not in concealed]
        known += [(name, value) for name, value in around.items() if _SECRET_NAME.search(name)]
        forms = {form for pair in known if _may_be_secret(*pair) for form in _forms(pair[1])}
        self._values = sorted(forms, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, HIDDEN)
        text = _without_marked(self._marks, text)
        text = _AFTER.sub(rf"\1{HIDDEN}", _IN_URL.sub(HIDDEN, _SHAPES.sub(HIDDEN, text)))
        for value in (value for value in self._values if len(value) > _RECOGNISABLE):
            text = _without_beginnings(value, text)
        return text


class _Mark(NamedTuple):
    """Enough to find a value in a text, and too little to tell what the value was."""

    length: int
    checksum: int  # 24 bits, of the value's first characters


def conceal(env: Mapping[str, str]) -> dict[str, str]:
    """The variables as they are stored for good: a report can still hide their values in logs."""

    def marks(name: str, value: str) -> list[_Mark]:
        forms = set(_forms(value)) if _may_be_secret(name, value) else set()
        return sorted(_Mark(len(form), _checksum(form[:_RECOGNISABLE])) for form in forms)

    return {
        name: value if value.startswith(_CONCEALED) else _CONCEALED + json.dumps(marks(name, value))
        for name, value in env.items()
    }


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="backslashreplace")) & 0xFFFFFF


def _without_marked(marks: list[_Mark], text: str) -> str:
    """A value may have been cut short, so no more than the rest of its line is hidden."""
    longest = {
        (min(mark.length, _RECOGNISABLE), mark.checksum): mark.length for mark in sorted(marks)
    }
    for width in sorted({width for width, _ in longest}, reverse=True):
        pieces, kept_from = [], 0
        for at in range(len(text) - width + 1):
            if at >= kept_from and (
                length := longest.get((width, _checksum(text[at : at + width])))
            ):
                pieces.append(text[kept_from:at])
                kept_from = at + width + len(text[at + width : at + length].partition("\n")[0])
        text = HIDDEN.join([*pieces, text[kept_from:]])
    return text


def _may_be_secret(name: str, value: str) -> bool:
    return len(value) >= (_SHORTEST if _SECRET_NAME.search(name) else _LONG) and not _is_path(value)


def _is_path(value: str) -> bool:
    """A random key can begin with a slash too."""
    return bool(_PATH.fullmatch(value)) and not _BASE64.fullmatch(value)


def _forms(value: str) -> Iterator[str]:
    """The value as it is, and as it looks in a traceback, in JSON, in a URL, and line by line."""
    yield from (value, repr(value)[1:-1], json.dumps(value)[1:-1])
    yield quote(value, safe="", errors="replace")
    yield from (line for line in map(str.strip, value.splitlines()) if len(line) >= _LONG)


def _without_beginnings(value: str, text: str) -> str:
    first, *others = text.split(value[:_RECOGNISABLE])
    for other in others:
        pairs = zip(other, value[_RECOGNISABLE:], strict=False)
        same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        first += HIDDEN + other[same:]
    return first
