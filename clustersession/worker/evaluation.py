"""Runs source among given variables, as a notebook's cell runs."""

import ast
import traceback
from types import CodeType
from typing import Any

from clustersession.worker.frozen import list_in_tracebacks

_TRACEBACK_CHARACTERS = 32_000
_NO_VALUE = compile("None", "", "eval")


def compile_cell(source: str, file: str) -> tuple[CodeType, CodeType]:
    """Its statements, and the expression that gives its value."""
    list_in_tracebacks(file, source)
    tree = ast.parse(source, file)
    value = _NO_VALUE
    if tree.body and isinstance(ending := tree.body[-1], ast.Expr):
        value = compile(ast.Expression(ending.value), file, "eval", dont_inherit=True)
        tree.body.pop()
    return compile(tree, file, "exec", dont_inherit=True), value


def last_value(codes: tuple[CodeType, CodeType], names: dict[str, Any]) -> Any:
    exec(codes[0], names)
    return eval(codes[1], names)


def is_silenced(source: str) -> bool:
    """As in a notebook, a semicolon at the end hides the last value."""
    return source.rstrip().endswith(";")


def describe(error: BaseException) -> str:
    """Its traceback, from the user's first frame on."""
    place = error.__traceback__
    while place and _is_ours(place.tb_frame.f_globals.get("__name__", "")):
        place = place.tb_next
    return "".join(traceback.format_exception(type(error), error, place))[-_TRACEBACK_CHARACTERS:]


def _is_ours(module: str) -> bool:
    return module in ("ast", "contextlib") or module.startswith("clustersession.")
