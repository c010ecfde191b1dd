"""Runs `job.eval` code among the script's own variables."""

import ast
import ctypes
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from clustersession.model.orders import Edit
from clustersession.worker.channel import pickled
from clustersession.worker.frozen import list_in_tracebacks

Outcome = tuple[bytes, str]  # the pickled value, or else a traceback


def run_edit(
    edit: Edit,
    frame: FrameType,
    defaults: dict[str, Any],
    is_lost_peer: Callable[[Exception], bool],
) -> Outcome:
    """`frame` is where the script began its loop, and `defaults` are names that it may lack."""
    before = {**defaults, **frame.f_globals, **frame.f_locals}
    names = dict(before)
    try:
        return pickled(_last_value(edit, names)), ""
    except (Exception, SystemExit) as error:
        if isinstance(error, Exception) and is_lost_peer(error):
            raise
        place = error.__traceback__
        while place and place.tb_frame.f_code.co_filename in (__file__, ast.__file__):
            place = place.tb_next
        return b"", "".join(traceback.format_exception(error.with_traceback(place)))
    finally:
        changed = {k: v for k, v in names.items() if k not in before or before[k] is not v}
        _assign(frame, changed)


def _last_value(edit: Edit, names: dict[str, Any]) -> Any:
    file = f"<eval {edit.id}>"
    list_in_tracebacks(file, edit.code)
    tree = ast.parse(edit.code, file)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr):
        exec(compile(tree, file, "exec"), names)
        return None
    tree.body.pop()
    exec(compile(tree, file, "exec"), names)
    return eval(compile(ast.Expression(last.value), file, "eval"), names)


def _assign(frame: FrameType, changed: dict[str, Any]) -> None:
    variables = frame.f_locals
    for name, value in changed.items():
        (variables if name in variables else frame.f_globals)[name] = value
    if sys.version_info < (3, 13):  # there, f_locals is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
