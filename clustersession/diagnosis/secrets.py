"""Takes secrets out of text that is to be sent to somebody else."""

import re
from collections.abc import Mapping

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
_LONG = 12


class Redactor:
    def __init__(self, given: Mapping[str, str], around: Mapping[str, str]) -> None:
        """Any long value among the `given` variables counts, and of those `around` the telltale."""
        named = (v for n, v in (*given.items(), *around.items()) if _SECRET_NAME.search(n))
        values = {*named, *(value for value in given.values() if len(value) >= _LONG)}
        kept = (v for v in values if len(v) >= _SHORTEST and not v.startswith("/"))
        self._values = sorted(kept, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, HIDDEN)
        return _AFTER.sub(rf"\1{HIDDEN}", _IN_URL.sub(HIDDEN, _SHAPES.sub(HIDDEN, text)))
