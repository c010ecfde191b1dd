"""What differs between the places where the verbs are used: a terminal, and a notebook."""

import contextvars
import sys

from clustersession.frontends.cli.follow import Printer


class Frontend:
    """The terminal. A notebook overrides what it does differently."""

    command, has_terminal = "clustersession", True

    @property
    def can_prompt(self) -> bool:
        return sys.stdin.isatty() and sys.stdout.isatty()

    def printer(self, as_json: bool) -> Printer:
        return Printer(as_json)

    def set_result(self, result: object) -> None:
        """Takes what the verb has started or found. A terminal has no use for it."""


_TERMINAL = Frontend()
frontend = contextvars.ContextVar("frontend", default=_TERMINAL)
