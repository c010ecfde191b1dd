"""Runs source among given variables, as a notebook's cell runs."""

import ast
import traceback
from types import CodeType
from typing import Any

from clustersession.rank.pinned_imports import list_in_tracebacks

_TRACEBACK_CHARACTERS = 32_000
_VALUE = "<value>"  # no code can mean this name


def compile_cell(source: str, file: str) -> CodeType:
    list_in_tracebacks(file, source)
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    tree = compile(source, file, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    if tree.body and isinstance(last := tree.body[-1], ast.Expr):
        name = ast.copy_location(ast.Name(_VALUE, ast.Store()), last)
        tree.body[-1] = ast.copy_location(ast.Assign([name], last.value), last)
    code: CodeType = compile(tree, file, "exec", flags, dont_inherit=True)
    return code


def last_value(code: CodeType, names: dict[str, Any]) -> Any:
    if (coroutine := eval(code, names)) is not None:
        import asyncio

        asyncio.run(coroutine)
    return names.pop(_VALUE, None)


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
    return module.partition(".")[0] in ("asyncio", "clustersession", "contextlib")
