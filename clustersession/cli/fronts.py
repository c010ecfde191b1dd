"""What differs between the places where the verbs are used: a terminal, and a notebook."""

import contextvars

from clustersession.cli.follow import Printer
from clustersession.client.job import Job
from clustersession.client.session import Session


class Front:
    command, has_terminal = "clustersession", True

    def printer(self, as_json: bool) -> Printer:
        return Printer(as_json)

    def give(self, result: Session | Job) -> None:
        """What the verb has started or found, where the caller can use that."""


_TERMINAL = Front()
front = contextvars.ContextVar("front", default=_TERMINAL)
