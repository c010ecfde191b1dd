"""Runs `job.eval` code among the script's own variables."""

import ctypes
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from clustersession.model.orders import Edit
from clustersession.worker import displays, evaluation
from clustersession.worker.channel import pickled, pickled_value

Outcome = tuple[bytes, str]  # the pickled value or output, and any traceback


def run_edit(
    edit: Edit,
    frame: FrameType,
    defaults: dict[str, Any],
    is_lost_peer: Callable[[Exception], bool],
) -> Outcome:
    """`frame` is where the script began its loop, and `defaults` are names that it may lack."""
    before = {**defaults, **frame.f_globals, **frame.f_locals}
    names = dict(before)
    shown: list[tuple[str, Any]] = []
    try:
        codes = evaluation.compile_cell(edit.code, f"<eval {edit.id}>")
        if not edit.shows:
            return pickled_value(evaluation.last_value(codes, names)), ""
        with displays.captured() as shown:
            value = evaluation.last_value(codes, names)
            displays.show_ending(None if evaluation.is_silenced(edit.code) else value)
        return pickled(shown), ""
    except (Exception, SystemExit) as error:
        if isinstance(error, Exception) and is_lost_peer(error):
            raise
        return pickled(shown), evaluation.describe(error)
    finally:
        changed = {k: v for k, v in names.items() if k not in before or before[k] is not v}
        _assign(frame, changed)


def _assign(frame: FrameType, changed: dict[str, Any]) -> None:
    variables = frame.f_locals
    for name, value in changed.items():
        (variables if name in variables else frame.f_globals)[name] = value
    if sys.version_info < (3, 13):  # there, f_locals is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
