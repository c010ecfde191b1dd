"""Takes secrets out of text that is to be sent to somebody else."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote

HIDDEN = "[hidden]"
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
        """Any long value among the `given` variables counts, and of those `around` the telltale."""
        named = (v for n, v in (*given.items(), *around.items()) if _SECRET_NAME.search(n))
        values = {*named, *(value for value in given.values() if len(value) >= _LONG)}
        kept = (v for v in values if len(v) >= _SHORTEST and not _is_path(v))
        self._values = sorted({f for value in kept for f in _forms(value)}, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, HIDDEN)
        text = _AFTER.sub(rf"\1{HIDDEN}", _IN_URL.sub(HIDDEN, _SHAPES.sub(HIDDEN, text)))
        for value in (value for value in self._values if len(value) > _RECOGNISABLE):
            text = _without_beginnings(value, text)
        return text


def _is_path(value: str) -> bool:
    """A random key can begin with a slash too."""
    return bool(_PATH.fullmatch(value)) and not _BASE64.fullmatch(value)


def _forms(value: str) -> Iterator[str]:
    """As it is, in a traceback, in JSON, in a URL, and line by line."""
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
