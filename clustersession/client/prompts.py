"""Asks the person what a login wants to know."""

import getpass
import os
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from clustersession.client.background_loop import on_callers_thread

# A page sets this, to ask in a dialog.
asker: ContextVar[Callable[[str], Awaitable[str | None]] | None] = ContextVar("asker", default=None)


async def ask_person(prompt: str) -> str | None:
    """The person's answer, or None where nobody would see the question."""
    if ask := asker.get():
        return await ask(prompt)
    return await on_callers_thread(lambda: _ask(prompt))


def _ask(prompt: str) -> str | None:
    notebook = getattr(getpass.getpass, "__module__", None) != "getpass"  # a kernel puts its own
    try:
        if notebook or _has_terminal():
            plain = "(yes/no" in prompt and not notebook and sys.stdin.isatty()
            return input(prompt) if plain else getpass.getpass(prompt)
        if program := os.environ.get("SSH_ASKPASS"):
            return subprocess.check_output([program, prompt], text=True).rstrip("\n")
    except (EOFError, OSError, NotImplementedError, subprocess.CalledProcessError):
        pass
    return None


def _has_terminal() -> bool:
    if os.environ.get("SSH_ASKPASS_REQUIRE") in ("force", "prefer") and "SSH_ASKPASS" in os.environ:
        return False
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
