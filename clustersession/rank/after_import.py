"""Acts on a module once the script has imported it, without importing it first."""

import sys
from collections.abc import Callable
from typing import Any


def after_import(module: str, name: str, act: Callable[[Any], object]) -> None:
    """Call `act` with the module once that has `name`: now, or at the first import after then."""
    watcher = _ImportWatcher(module, name, act)
    watcher.find_spec()
    if not watcher.done:
        sys.meta_path.insert(0, watcher)


class _ImportWatcher:
    """Finds no module, and only uses each import to look."""

    def __init__(self, module: str, name: str, act: Callable[[Any], object]) -> None:
        self.done, self._module, self._name, self._act = False, module, name, act

    def find_spec(self, *_: object, **__: object) -> None:
        if not self.done and hasattr(module := sys.modules.get(self._module), self._name):
            self.done = True
            self._act(module)
