"""Small pieces of the sentences that users read."""

import difflib
import signal
from collections.abc import Iterable


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a sentence that names the nearest right word, if one is near."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f"; did you mean {near[0]!r}?" if near else "."
