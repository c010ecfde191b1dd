"""Runs `job.eval` code among the script's own variables."""

import contextlib
import ctypes
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any

from clustersession.elastic.supervision import supervisor
from clustersession.model.orders import Edit
from clustersession.rank import displays, evaluation
from clustersession.rank.channel import pickled, pickled_value

Outcome = tuple[bytes, str]  # the pickled value or output, and any traceback
_SETTINGS = (bool, int, float, str, FunctionType)
_STAYED = "<lent to edits>"
_POLL_SECONDS = 0.05


def run_edit(
    edit: Edit,
    frame: FrameType,
    defaults: dict[str, Any],
    is_lost_peer: Callable[[Exception], bool],
) -> Outcome:
    """`frame` is where the script began its loop, and `defaults` are names that it may lack."""
    shown: list[tuple[str, Any]] = []
    try:
        code = evaluation.compile_cell(edit.code, f"<eval {edit.id}>")
        with _variables(frame, defaults, edit.code) as names, _interruptible(edit.id):
            if not edit.shows:
                return pickled_value(evaluation.last_value(code, names)), ""
            settings = {k: v for k, v in names.items() if isinstance(v, _SETTINGS)}
            with displays.captured() as shown:
                value = evaluation.last_value(code, names)
                displays.show_ending(None if evaluation.is_silenced(edit.code) else value)
                _warn_of([name for name, old in settings.items() if names.get(name) is not old])
        return pickled(shown), ""
    except (Exception, SystemExit, _Interrupt) as error:
        if isinstance(error, Exception) and is_lost_peer(error):
            raise
        return pickled(shown), evaluation.describe(error)


class _Interrupt(KeyboardInterrupt):
    """Of the edit alone."""


@contextlib.contextmanager
def _interruptible(edit: int) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    over, main = threading.Event(), threading.get_ident()

    def interrupt(*_: object) -> None:
        if not over.is_set():
            raise _Interrupt

    def watch() -> None:
        while not over.wait(_POLL_SECONDS):
            if supervisor().loop_order.interrupted_edit == edit:
                signal.pthread_kill(main, signal.SIGURG)  # which by default does nothing
                return

    before = signal.signal(signal.SIGURG, interrupt)
    threading.Thread(target=watch, name="clustersession-edit", daemon=True).start()
    try:
        yield
    finally:
        over.set()
        signal.signal(signal.SIGURG, before)


@contextlib.contextmanager
def _variables(frame: FrameType, defaults: dict[str, Any], source: str) -> Iterator[dict[str, Any]]:
    """The frame's real globals, with those of its locals and the defaults that the source names.

    These stay, for any function that the source leaves behind, unless they hide a global.
    """
    names, named = frame.f_globals, set(re.findall(r"\w+", source))
    stayed: dict[str, int] = names.setdefault(_STAYED, {})
    real = {name: value for name, value in names.items() if stayed.get(name) != id(value)}
    own = {} if frame.f_locals is names else dict(frame.f_locals)
    lacking = {name: value for name, value in defaults.items() if name not in real}
    lent = {name: value for name, value in {**lacking, **own}.items() if name in named}
    names.update(lent)
    try:
        yield names
    finally:
        changed = {
            name: names[name] for name in lent if names.get(name, lent[name]) is not lent[name]
        }
        names.update((name, real[name]) for name in lent if name in real)
        stayed.update((name, id(lent[name])) for name in lent if name not in real)
        _assign(frame, changed)


def _assign(frame: FrameType, changed: dict[str, Any]) -> None:
    variables = frame.f_locals
    for name, value in changed.items():
        (variables if name in variables else frame.f_globals)[name] = value
    if sys.version_info < (3, 13):  # there, f_locals is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _warn_of(changed: list[str]) -> None:
    if changed:
        print(
            f"Warning: a rank that joins later will not have the new {', '.join(changed)}. It gets "
            "the model, the optimizer, the scheduler and loop.state.",
            file=sys.stderr,
        )
