"""Packs a function or other values for the ranks, with the user's own modules that they need."""

import contextlib
import inspect
import linecache
import marshal
import math
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import cloudpickle

from clustersession.client import sources
from clustersession.client.packed_code import PackedCode
from clustersession.host import by_value
from clustersession.host.imports import is_library
from clustersession.model.errors import BadInput
from clustersession.model.sizes import size_in_words
from clustersession.model.specs import Code
from clustersession.protocol.values import reduce_large_tensor


class _TooLarge(Exception):
    pass


class _Pieces(list[memoryview]):
    """A file that copies nothing, and gives up as soon as the pickle would pass the limit."""

    def __init__(self, limit: float) -> None:
        self._room = limit

    def write(self, data: Any) -> None:
        self.append(pickle.PickleBuffer(data).raw())
        self._room -= len(self[-1])
        if self._room < 0:
            raise _TooLarge


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names that cloudpickle blanks, and their text, so that tracebacks read."""

    def __init__(self, file: _Pieces) -> None:
        super().__init__(file)
        self.listings: dict[str, str] = {}
        self.definitions: list[by_value.Definition] = []  # what goes by value

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.listings[value.co_filename] = "".join(linecache.getlines(value.co_filename))
            return marshal.loads, (marshal.dumps(value),)
        reduced = reduce_large_tensor(value) or super().reducer_override(value)
        if reduced is not NotImplemented and by_value.is_named(value):
            self.definitions.append((value.__qualname__, value))
        return reduced


def pack(
    value: object,
    name: str,
    parts: dict[str, object],
    whole: object = None,
    limit: float = math.inf,
) -> PackedCode:
    """`parts` describe what the value holds, to name the one at fault. The module of `whole`
    travels by value, so that the ranks need not import it.
    """
    try:
        try:
            with _by_value(inspect.getmodule(whole)):
                pickled, listings = _dump(value, limit)
        except _TooLarge:
            raise
        except Exception:  # that module holds something like a lock; the ranks can import it
            pickled, listings = _dump(value, limit)
    except _TooLarge:
        raise BadInput(
            f"{name} cannot be sent to the ranks: with its arguments and variables it is over the "
            f"limit of {size_in_words(limit)}. Let the ranks read the data from a file."
        ) from None
    except Exception as error:
        raise BadInput(f"{name} cannot be sent to the ranks{_culprit(parts)}: {error}.") from None
    path = tuple(os.path.abspath(entry) for entry in sys.path if not is_library(entry))
    names = PackedCode(Code(), pickled).without_data
    own = [m for m in list(sys.modules) if _is_own(m) and m.encode() in names]
    found = {n: s for folder in path[::-1] for n, s in sources.collect(folder, own).items()}
    return PackedCode(Code(found, sys.version_info[:2], path, listings), pickled)


def variables(function: Callable[..., Any]) -> dict[str, object]:
    try:
        used = inspect.getclosurevars(function)
    except (TypeError, ValueError):
        return {}
    return {f"its variable `{n}`": value for n, value in {**used.globals, **used.nonlocals}.items()}


def _dump(value: object, limit: float = math.inf) -> tuple[_Pieces, dict[str, str]]:
    file = _Pieces(limit)
    pickler = _Pickler(file)
    pickler.dump(by_value.Publishing(value, pickler.definitions))
    return file, pickler.listings


@contextlib.contextmanager
def _by_value(module: Any) -> Iterator[None]:
    name = getattr(module, "__name__", "")
    if name in cloudpickle.list_registry_pickle_by_value() or not _is_own(name):
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _culprit(parts: dict[str, object]) -> str:
    for description, value in parts.items():
        try:
            _dump(value)
        except Exception:
            return f", for {description}"
    return ""


def _is_own(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return module != "__main__" and isinstance(file, str) and not is_library(file)
