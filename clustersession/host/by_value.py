"""Classes and functions that came by value, where plain pickle looks for them by name.

`torch.save`, `pickle` and a spawned loader worker all use plain pickle.
"""

import importlib.util
import io
import pickle
import sys
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from multiprocessing import context, reduction
from typing import Any, ClassVar

from clustersession.host.libraries import import_cloudpickle

_published: dict[str, dict[str, Any]] = {}  # by module and name
Definition = tuple[str, Any]  # with its qualified name, which cloudpickle drops from a class


class Publishing:
    """Unpickles as `value`, once the `definitions` that it has brought can be found by name."""

    def __init__(self, value: object, definitions: list[Definition]) -> None:
        """A pickler fills `definitions` as it goes through `value`, and gets to them afterwards."""
        self._value, self._definitions = value, definitions

    def __reduce__(self) -> tuple[Any, ...]:
        return publish, (self._value, self._definitions)


def is_named(value: object) -> bool:
    """Whether it is a class or a function that its module has under its qualified name."""
    if not isinstance(value, type | types.FunctionType):
        return False
    found: object = sys.modules.get(value.__module__)
    for name in value.__qualname__.split(".") if isinstance(value, type) else [value.__qualname__]:
        found = getattr(found, "__dict__", {}).get(name)
    return found is value


def publish(value: Any, definitions: list[Definition]) -> Any:
    """A name that a cell has assigned by itself stays as it is."""
    for name, each in sorted(definitions, key=lambda it: it[0].count(".")):
        each.__qualname__ = name
        if "." not in name:
            _name(each.__module__, name, each)
        elif each.__module__ == "__main__":
            _name_inner_class(name, each)
    if _published.keys() - sys.modules.keys() and _PublishingFinder not in sys.meta_path:
        sys.meta_path.insert(0, _PublishingFinder)
    send_to_spawned_processes()
    return value


def _name(module_name: str, name: str, value: object) -> None:
    module, known = sys.modules.get(module_name), _published.setdefault(module_name, {})
    if module and (module_name != "__main__" or vars(module).get(name) is known.get(name)):
        vars(module)[name] = value
    known[name] = value


def _name_inner_class(path: str, inner: type) -> None:
    """Where the class around it has not come, an empty one takes its place."""
    first, *between, last = path.split(".")
    if first not in _published.get("__main__", {}):
        _name("__main__", first, _empty_class(first))
    outer = _published["__main__"][first]
    for name in between:
        if not hasattr(outer, name):
            setattr(outer, name, _empty_class(f"{outer.__qualname__}.{name}"))
        outer = getattr(outer, name)
    if getattr(outer, last, None) is not inner:
        setattr(outer, last, inner)


def _empty_class(path: str) -> type:
    return type(path.rpartition(".")[2], (), {"__module__": "__main__", "__qualname__": path})


def send_to_spawned_processes() -> None:
    """They cannot import a `__main__` that has no file, so its definitions go by value."""
    reduction.ForkingPickler.reducer_override = _reduce_for_spawn  # type: ignore[method-assign]


def _reduce_for_spawn(_pickler: object, value: Any) -> Any:
    if context.get_spawning_popen() is None or not _has_no_file(value):
        return NotImplemented
    definitions: list[Definition] = []

    class NotingPickler(import_cloudpickle().Pickler):  # type: ignore[misc]
        def reducer_override(self, each: Any) -> Any:
            if _has_no_file(each):
                definitions.append((each.__qualname__, each))
            return super().reducer_override(each)

    NotingPickler(file := io.BytesIO()).dump(Publishing(value, definitions))
    return pickle.loads, (file.getvalue(),)


def _has_no_file(value: Any) -> bool:
    is_in_main = is_named(value) and value.__module__ == "__main__"
    return is_in_main and not hasattr(sys.modules["__main__"], "__file__")


class _PublishingFinder:
    """A function's own module travels by value too. If it is imported, it gets those classes."""

    _searching: ClassVar[set[str]] = set()

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _published or name in cls._searching:
            return None
        cls._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            cls._searching.remove(name)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def exec_module(module: types.ModuleType) -> None:
                run(module)
                vars(module).update(_published[name])

            vars(spec.loader)["exec_module"] = exec_module
        return spec
