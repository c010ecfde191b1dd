"""Tells a script that caught an exception and gave up from one that dealt with it."""

import ast
import linecache
import re
from collections.abc import Collection, Iterator, Sequence

from clustersession.model.evidence import RaisedError
from clustersession.model.frames import Frame

_CATCH_ALL = {"Exception", "BaseException"}
_ENTRY_POINT = re.compile(r"main|train")
# A peer that has left is to be expected in these: at clean-up, and by a server.
_MAY_FAIL = re.compile(r"barrier|destroy_process_group|init_process_group|recv")
_END_OF_INPUT = ("EOFError", "_queue.Empty", "queue.Empty")
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def gave_up(error: RaisedError, handler: Sequence[Frame], work: Collection[Frame]) -> bool:
    """`handler` is the stack that caught it, and `work` has the lines that led to training.

    The rank has done no work since.
    """
    around = list(_statements_around(handler[-1])) if handler else []
    clause = next((n for n in reversed(around) if isinstance(n, ast.ExceptHandler)), None)
    if clause is None or _tries_again(clause, error):
        return False
    is_of_store = error.is_a("torch.distributed.DistStoreError")  # such as a key that is not set
    if error.collective and not is_of_store and not _MAY_FAIL.search(error.collective):
        return True
    statement, leaves = around[around.index(clause) - 1], _leaves(clause)
    loops = [node for node in around if isinstance(node, _LOOPS)]
    # As in a sweep, whose last trial may fail like any other. A `break` leaves one loop only.
    left_running = loops[:-1] if isinstance(clause.body[-1], ast.Break) else [] if leaves else loops
    is_repeated = any(map(_loops_around, handler[:-1])) or left_running
    # An error of torch's own is caught by name also to find the largest batch that fits.
    if is_repeated or not _catches(clause, _CATCH_ALL | (set() if loops else {"RuntimeError"})):
        return False
    if _is_end_of_input(error):
        return False
    called = [frame.function for frame in error.frames[1:] if frame.is_users]
    if handler[-1].function == "<module>" and called and _ENTRY_POINT.fullmatch(called[0]):
        return leaves or _is_last(statement, around[0]) or _breaks_off(error, work)
    return _breaks_off(error, work)


def _tries_again(clause: ast.ExceptHandler, error: RaisedError) -> bool:
    """Whether the handler calls the function that failed. No torch need have seen that work."""
    failed = [frame.function for frame in error.frames[:2] if frame.is_users]
    calls = (node.func for node in ast.walk(clause) if isinstance(node, ast.Call))
    return any(isinstance(call, ast.Name) and call.id in failed for call in calls)


def _is_end_of_input(error: RaisedError) -> bool:
    """A `while True` that reads has no other way to end."""
    innermost = [loop for frame in error.frames if frame.is_users for loop in _loops_around(frame)][
        -1:
    ]
    return error.is_a(*_END_OF_INPUT) and any(
        isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant) for loop in innermost
    )


def _breaks_off(error: RaisedError, work: Collection[Frame]) -> bool:
    """Whether the exception passed through a loop that has done the work."""
    return any(
        line.file == frame.file and loop.lineno <= line.line <= (loop.end_lineno or 0)
        for frame in error.frames
        if frame.is_users
        for loop in _loops_around(frame)
        for line in work
    )


def _catches(clause: ast.ExceptHandler, types: Collection[str]) -> bool:
    names = (node.id for node in ast.walk(clause.type or clause) if isinstance(node, ast.Name))
    return clause.type is None or any(name in types for name in names)


def _leaves(clause: ast.ExceptHandler) -> bool:
    last = clause.body[-1]
    is_exit = isinstance(last, ast.Expr) and re.match(r"[\w.]*(exit|quit)\(", ast.unparse(last))
    return bool(is_exit) or isinstance(last, ast.Break | ast.Return)


def _is_last(statement: ast.AST, module: ast.AST) -> bool:
    """Whether the script has nothing left to do after it."""
    last = module
    while isinstance(last, ast.Module | ast.If | ast.With):
        last = last.body[-1]
    return last is statement


def _loops_around(frame: Frame) -> list[ast.For | ast.AsyncFor | ast.While]:
    return [node for node in _statements_around(frame) if isinstance(node, _LOOPS)]


def _statements_around(frame: Frame) -> Iterator[ast.AST]:
    """From the module inward."""
    if frame.is_ours:
        return
    node: ast.AST | None = ast.parse("".join(linecache.getlines(frame.file)))
    while node is not None:
        yield node
        inner = (
            child
            for child in ast.iter_child_nodes(node)
            if isinstance(child, ast.stmt | ast.ExceptHandler)
            and child.lineno <= frame.line <= (child.end_lineno or 0)
        )
        node = next(inner, None)
