"""Finds the manual's pages and their code blocks.

A comment before a block, which no reader sees, says what a test does with it:

    <!-- file: train.py -->     save it under that name
    <!-- not run: REASON -->    only check its names and flags
    <!-- not checked: WHY -->   only run it
    <!-- fails -->              run it, and expect an exit status other than 0

`<!-- invisible-code-block: python ... -->` holds what a page needs or asserts and does not show.
There, `output` is what the last visible block printed.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from sybil import Document
from sybil.parsers.markdown.lexers import DirectiveInHTMLCommentLexer, FencedCodeBlockLexer

ROOT = Path(__file__).parents[2]
PAGES = [
    str(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
]
_LEXERS = (
    FencedCodeBlockLexer(r"\w+"),
    DirectiveInHTMLCommentLexer("invisible-code-block|file|not run|not checked|fails"),
)


@dataclass
class Block:
    place: str
    language: str
    source: str
    visible: bool
    marks: dict[str, str]


def blocks(page):
    found, marks = [], {}
    for example in Document.parse(str(ROOT / page), *_LEXERS):
        parts = example.region.lexemes
        directive = parts.get("directive")
        if directive in (None, "invisible-code-block"):
            language = parts.get("language") or parts["arguments"]
            place = f"{page}:{example.line}"
            found.append(Block(place, language, str(parts["source"]), directive is None, marks))
            marks = {}
        else:
            marks[directive] = parts["arguments"].strip()
    return found


def inline_code(page):
    """What stands between single backticks in the page's prose and tables."""
    prose = re.sub(r"```.*?```|<!--.*?-->", "", (ROOT / page).read_text(), flags=re.DOTALL)
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]
