"""Results that are kept from one decision to the next, for as long as their inputs are equal."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Memo(Generic[K, V]):
    def __init__(self) -> None:
        self._before: dict[K, tuple[object, V]] = {}
        self._now: dict[K, tuple[object, V]] = {}

    def get(self, key: K, inputs: object, make: Callable[..., V], *args: Any) -> V:
        """Nothing in `inputs` may be changed in place afterwards."""
        entry = self._before.get(key)
        value = entry[1] if entry and entry[0] == inputs else make(*args)
        self._now[key] = (inputs, value)  # the new objects, which next time need no deep comparison
        return value

    def drop_unused(self) -> None:
        """Call it after each pass over the keys."""
        self._before, self._now = self._now, {}
