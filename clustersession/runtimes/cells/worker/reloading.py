"""Gives a module's new code to the functions, classes and objects that exist already."""

import ast
import enum
import gc
import sys
import types
from collections import Counter, UserDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from clustersession.model.debug import log_and_ignore

_OF_FUNCTION = ("__code__", "__defaults__", "__kwdefaults__", "__doc__", "__annotations__")
_ABSENT = object()


def run_again(module: types.ModuleType, code: types.CodeType) -> None:
    """The module starts as empty as a new one. After a failure it has its names of before."""
    variables, before = vars(module), vars(module).copy()
    for name, value in before.items():
        is_submodule = sys.modules.get(f"{module.__name__}.{name}", _ABSENT) is value
        if not (name.startswith("__") or is_submodule):
            del variables[name]
    names = _Names(module, before, code)
    try:
        exec(code, variables, names)
    except BaseException:
        variables.clear()
        variables.update(before)
        raise
    classes: dict[type, type] = {}
    for name, new in list(variables.items()):
        if _is_redefinition(before.get(name), new, module.__name__, name):
            classes.update(_class_pairs(before[name], new))
    _move_to_new_classes(classes)


class _Names(UserDict[str, Any]):
    """The module's names. A function or an enum's member keeps its identity from the moment it is
    defined, so that what the module goes on to build refers to the same objects as what exists.
    """

    def __init__(self, module: types.ModuleType, before: dict[str, Any], code: types.CodeType):
        self.data, self._module = vars(module), module.__name__
        bodies = Counter(it.co_name for it in code.co_consts if isinstance(it, types.CodeType))
        # Of two functions under one name, each may be kept somewhere.
        self._old = {name: old for name, old in before.items() if bodies[name] < 2}

    def __setitem__(self, name: str, value: Any) -> None:
        old = self._old.get(name)
        if _is_redefinition(old, value, self._module, name):
            if isinstance(value, types.FunctionType):
                value = _with_new_code(self._old[name], value)
            for pair in _class_pairs(old, value):
                _keep_members(*pair)
            if value is old or isinstance(value, type):
                del self._old[name]
        self.data[name] = value


def _is_redefinition(old: Any, new: Any, module: str, name: str) -> bool:
    """Not so for another name of something, as in `activation = relu`."""
    kind = type if isinstance(old, type) else types.FunctionType
    return old is not new and all(
        isinstance(it, kind) and (it.__module__, it.__qualname__) == (module, name)
        for it in (old, new)
    )


def _class_pairs(old: Any, new: Any) -> Iterator[tuple[type, type]]:
    """A class and its successor, and so for the classes within."""
    if isinstance(old, type):
        yield old, new
        for name, inner in vars(new).items():
            former, place = vars(old).get(name), f"{new.__qualname__}.{name}"
            if _is_redefinition(former, inner, new.__module__, place):
                yield from _class_pairs(former, inner)


def _keep_members(old: Any, new: Any) -> None:
    """An enum's members are compared by identity, so the new class takes those that exist."""
    if not (isinstance(old, enum.EnumMeta) and isinstance(new, enum.EnumMeta)):
        return
    members, by_value = vars(new)["_member_map_"], vars(new)["_value2member_map_"]
    for name, member in list(members.items()):
        kept: Any = old.__members__.get(name)
        if kept is None or not kept.name == member.name == name:
            continue
        if vars(new)["_member_type_"] is not object and kept.value != member.value:
            continue  # an int or a str cannot change, and is compared by its value
        with log_and_ignore(TypeError):  # it is of another type now
            object.__setattr__(kept, "__class__", new)
            vars(kept).update(vars(member))
            for table in (members, by_value):
                table.update({key: kept for key, it in table.items() if it is member})
            for key, it in list(vars(new).items()):
                if it is member:
                    type.__setattr__(new, key, kept)
                elif isinstance(it, types.DynamicClassAttribute) and key == name:
                    vars(it)["member"] = kept


def rebind(
    variables: dict[str, Any],
    statements: Iterable[ast.ImportFrom],
    before: Mapping[str, Mapping[str, Any]],
) -> None:
    """What cells got by `from module import name`, unless they have assigned it since."""
    for statement in statements:
        old = before.get(statement.module or "", {})
        new = vars(sys.modules[statement.module]) if old and statement.module else {}
        for alias in statement.names:
            for name in old if alias.name == "*" else [alias.name]:
                own = alias.asname or name
                is_unchanged = variables.get(own, _ABSENT) is old.get(name)
                if is_unchanged and name in new and not name.startswith("__"):
                    variables[own] = new[name]


def _with_new_code(old: types.FunctionType, new: types.FunctionType) -> types.FunctionType:
    """The old function where that can be, so that references to it get the new code too."""
    has_same_closure = old.__code__.co_freevars == new.__code__.co_freevars
    if not has_same_closure or old.__globals__ is not new.__globals__:
        return new
    for name in _OF_FUNCTION:
        setattr(old, name, getattr(new, name))
    vars(old).update(vars(new))
    # torch.jit.script would hand out what it has compiled from the old code.
    getattr(sys.modules.get("torch.jit._state"), "_jit_caching_layer", {}).pop(old, None)
    for cell, new_cell in zip(old.__closure__ or (), new.__closure__ or (), strict=True):
        with log_and_ignore(ValueError):  # an empty one
            cell.cell_contents = new_cell.cell_contents
    return old


def _move_to_new_classes(classes: dict[type, type]) -> None:
    """Instances, such as a model, and subclasses that cells have defined."""
    for each in gc.get_referrers(*classes) if classes else ():
        with log_and_ignore(TypeError):  # the new class has other slots
            if new := classes.get(type(each)):
                object.__setattr__(each, "__class__", new)
    for old, new in classes.items():
        _renew_methods(old, new)
        subclasses: list[type] = type.__subclasses__(old)
        for subclass in set(subclasses) - classes.keys():
            with log_and_ignore(TypeError):
                subclass.__bases__ = tuple(classes.get(it, it) for it in subclass.__bases__)


def _renew_methods(old: type, new: type) -> None:
    """A bound method that is kept, such as a hook, holds the old function. So does the old class,
    which from now on makes instances of the new one.
    """
    for name, method in list(vars(new).items()):
        former, place = vars(old).get(name), f"{new.__qualname__}.{name}"
        is_method = isinstance(former, types.FunctionType)
        if is_method and _is_redefinition(former, method, new.__module__, place):
            type.__setattr__(new, name, _with_new_code(vars(old)[name], method))
    if not isinstance(old, enum.EnumMeta):
        make: Any = old.__new__

        def make_new(kind: Any, /, *args: Any, **keywords: Any) -> Any:
            if kind is old:
                return new(*args, **keywords)
            return make(kind) if make is object.__new__ else make(kind, *args, **keywords)

        type.__setattr__(old, "__new__", staticmethod(make_new))
