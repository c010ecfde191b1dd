"""What differs between the places where the verbs are used: a terminal, and a notebook."""

import contextvars

from clustersession.api.session import AsyncSession
from clustersession.client.job import AsyncJob
from clustersession.frontends.cli.follow import Printer


class Front:
    command, has_terminal = "clustersession", True

    def printer(self, as_json: bool) -> Printer:
        return Printer(as_json)

    def give(self, result: AsyncSession | AsyncJob) -> None:
        """What the verb has started or found, where the caller can use that."""


_TERMINAL = Front()
front = contextvars.ContextVar("front", default=_TERMINAL)
