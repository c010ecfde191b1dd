"""Gets the main thread out of a cell: out of its collectives first, and then by an interrupt."""

import signal
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
SIGNAL = signal.SIGUSR2  # SIGINT's handler is often replaced, by pdb for one
_POLL_SECONDS = 0.05
_INSIST_SECONDS = 3.0


class Task:
    """One piece of work, which other threads can end."""

    def __init__(self, sever: Callable[[], None]) -> None:
        self.halted = False
        self.verdict = ""  # its error, where it was halted for a fault of its own
        self._sever = sever
        self._exposed = self._due = self._watched = self._over = False

    def expose(self, work: Callable[[], T]) -> T:
        """Only this can be interrupted, never our own bookkeeping around it."""
        try:
            self._exposed = True
            self.raise_if_due()
            return work()
        finally:
            self._exposed = False

    def end(self) -> None:
        self._exposed, self._over = False, True

    def halt(self, patience: float, insist: bool = False) -> None:
        self.halted = True
        _in_background(lambda: self._halt(patience, insist))

    def halt_if(self, find_fault: Callable[[], str]) -> None:
        """Watch from now on, and halt it as soon as there is a fault."""

        def watch() -> None:
            while not self._over and not self.halted:
                if fault := find_fault():
                    self.verdict = fault
                    self.halt(patience=0)
                time.sleep(_POLL_SECONDS)

        if not self._watched:
            self._watched = True
            _in_background(watch)

    def _halt(self, patience: float, insist: bool) -> None:
        waited, due = 0.0, patience
        while not self._over:
            self._sever()  # again and again, since a group that is forming opens new sockets
            if waited >= due:
                self._due, due = True, waited + _INSIST_SECONDS if insist else float("inf")
                if self._exposed:
                    signal.pthread_kill(threading.main_thread().ident or 0, SIGNAL)
            time.sleep(_POLL_SECONDS)
            waited += _POLL_SECONDS

    def raise_if_due(self) -> None:
        if self._exposed and self._due:
            self._due = False
            raise KeyboardInterrupt


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="clustersession-halt", daemon=True).start()
