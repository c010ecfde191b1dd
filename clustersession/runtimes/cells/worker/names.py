"""Which variables a cell makes, and which it needs to find."""

import dis
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

_LOADS = ("LOAD_NAME", "LOAD_GLOBAL")
_STORES = ("STORE_NAME", "STORE_GLOBAL")
_PLAIN = (int, float, str, bytes)
_GIVEN = {"rank", "world_size", "device", "__name__", "get_ipython"}


class ReplayedNames:
    """The variables that a new rank would have too: those that are as pushed or set up."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._values: dict[str, Callable[[], object]] = {}

    def add(self, names: Iterable[str]) -> None:
        self._values.update((n, _held(self._variables[n])) for n in names if n in self._variables)

    def renew(self) -> None:
        """They have changed in a way that a new rank's would too."""
        self.add(list(self._values))

    def forget_changed(self) -> None:
        for name, value in list(self._values.items()):
            then, now = value(), self._variables.get(name, self)
            if then is not now and not (type(then) is type(now) in _PLAIN and then == now):
                del self._values[name]

    def lacking(self, names: set[str]) -> tuple[str, ...]:
        return tuple(sorted(names - self._values.keys() - _GIVEN))


def _held(value: object) -> Callable[[], object]:
    """Weakly where that can be, so that `del` frees a model."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def assigned(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname in _STORES}


def needed(code: CodeType, variables: dict[str, Any]) -> set[str]:
    """The variables that the code reads before it assigns them, or that their functions read."""
    own: set[str] = set()
    wanted: list[str] = []
    deferred: list[str] = []  # read inside its functions, and so possibly after any assignment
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
