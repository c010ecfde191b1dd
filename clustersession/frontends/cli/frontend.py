"""What differs between the places where the verbs are used: a terminal, and a notebook."""

import contextvars

from clustersession.api.session import AsyncSession
from clustersession.client.job import AsyncJob
from clustersession.frontends.cli.follow import Printer


class Frontend:
    """The terminal. A notebook overrides what it does differently."""

    command, has_terminal = "clustersession", True

    def printer(self, as_json: bool) -> Printer:
        return Printer(as_json)

    def set_result(self, result: AsyncSession | AsyncJob) -> None:
        """Takes what the verb has started or found. A terminal has no use for it."""


_TERMINAL = Frontend()
frontend = contextvars.ContextVar("frontend", default=_TERMINAL)
