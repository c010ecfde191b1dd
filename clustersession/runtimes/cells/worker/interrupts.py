"""Gets the main thread out of a cell: out of its collectives first, and then by an interrupt."""

import signal
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
SIGNAL = signal.SIGUSR2  # SIGINT's handler is often replaced, by pdb for one
_POLL_SECONDS = 0.05
_REPEAT_SECONDS = 3.0


class InterruptibleTask:
    """One piece of work, which other threads can end."""

    def __init__(self, abort: Callable[[], None]) -> None:
        self.halted = False
        self.fault = ""  # the error to report, if `halt_if` found one
        self._abort_collectives = abort
        self._interruptible = self._interrupt_due = self._watched = self._ended = False

    def run_interruptibly(self, work: Callable[[], T]) -> T:
        """Only `work` can be interrupted, never our own bookkeeping around it."""
        try:
            self._interruptible = True
            self.raise_if_due()
            return work()
        finally:
            self._interruptible = False

    def end(self) -> None:
        self._interruptible, self._ended = False, True

    def halt(self, patience: float, repeat: bool = False) -> None:
        """Abort its collectives now, and interrupt it after `patience` seconds."""
        self.halted = True
        _in_background(lambda: self._halt(patience, repeat))

    def halt_if(self, find_fault: Callable[[], str]) -> None:
        """Watch from now on, and halt it as soon as there is a fault."""

        def watch() -> None:
            while not self._ended and not self.halted:
                if fault := find_fault():
                    self.fault = fault
                    self.halt(patience=0)
                time.sleep(_POLL_SECONDS)

        if not self._watched:
            self._watched = True
            _in_background(watch)

    def _halt(self, patience: float, repeat: bool) -> None:
        waited, due = 0.0, patience
        while not self._ended:
            self._abort_collectives()  # repeatedly, since a forming group opens new sockets
            if waited >= due:
                self._interrupt_due = True
                due = waited + _REPEAT_SECONDS if repeat else float("inf")
                if self._interruptible:
                    signal.pthread_kill(threading.main_thread().ident or 0, SIGNAL)
            time.sleep(_POLL_SECONDS)
            waited += _POLL_SECONDS

    def raise_if_due(self) -> None:
        if self._interruptible and self._interrupt_due:
            self._interrupt_due = False
            raise KeyboardInterrupt


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="clustersession-halt", daemon=True).start()
