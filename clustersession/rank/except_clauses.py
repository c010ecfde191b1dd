"""Compiles the job's own code so that each `except` clause first tells us of its exception.

Before Python 3.12, the only other way to see a silent handler is tracing, which slows every line.
"""

import ast
import builtins
import types

HOOK = "__clustersession_caught__"
# A function that is pickled can end up in a process without the hook.
_CALL = f"try: {HOOK}()\nexcept (NameError, RecursionError): pass"
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")

# A worker of Ray records nothing, but `torch.compile` stops at a name that is not defined.
vars(builtins).setdefault(HOOK, lambda: None)


def compile_with_hook(text: bytes, path: str) -> types.CodeType:
    # Numba compiles bytecode, and refuses a call that it does not know.
    if b"except" in text and b"numba" not in text:
        try:
            tree = ast.parse(text, path)
            _add_calls(tree)
            return compile(tree, path, "exec", dont_inherit=True)
        except (RecursionError, SyntaxError):  # too deep for a tree, or the script's own error
            pass
    return compile(text, path, "exec", dont_inherit=True)


def _add_calls(node: ast.AST) -> None:
    for block in _BLOCKS:
        for child in getattr(node, block, ()):
            _add_calls(child)
    if isinstance(node, ast.ExceptHandler):
        call = ast.parse(_CALL).body[0]
        for part in ast.walk(call):
            vars(part).update(lineno=node.lineno, end_lineno=node.lineno)
            vars(part).update(col_offset=0, end_col_offset=0)
        node.body.insert(0, call)
