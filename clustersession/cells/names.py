"""Which variables a cell makes, and which it needs to find."""

import dis
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

_LOADS = ("LOAD_NAME", "LOAD_GLOBAL")
_STORES = ("STORE_NAME", "STORE_GLOBAL")


def assigned(codes: Iterable[CodeType]) -> set[str]:
    steps = (step for code in codes for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname in _STORES}


def needed(codes: Iterable[CodeType], variables: dict[str, Any]) -> set[str]:
    """Those of the variables that it reads before it assigns them, or that their functions do."""
    own: set[str] = set()
    wanted: list[str] = []
    deferred: list[str] = []  # read inside its functions, and so possibly after any assignment
    for code in codes:
        for step in dis.get_instructions(code):
            if step.opname in _STORES:
                own.add(step.argval)
            elif step.opname in _LOADS and step.argval not in own:
                wanted.append(step.argval)
            elif isinstance(step.argval, CodeType):
                deferred += _read_by(step.argval)
    wanted += (name for name in deferred if name not in own)
    found: set[str] = set()
    while wanted:
        name = wanted.pop()
        if name in variables and name not in found:
            found.add(name)
            for function in _functions_of(variables[name]):
                if function.__globals__ is variables:
                    wanted += (other for other in _read_by(function.__code__) if other not in own)
    return found


def _read_by(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname in _LOADS:
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _read_by(step.argval)


def _functions_of(value: object) -> list[FunctionType]:
    if isinstance(value, FunctionType):
        return [value]
    kind = value if isinstance(value, type) else type(value)
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [member for member in members if isinstance(member, FunctionType)]
