"""The rank's variables, and the code and values that cells bring to them."""

import builtins
import importlib
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from clustersession.host import by_value
from clustersession.host.libraries import import_cloudpickle
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.model.specs import Code
from clustersession.protocol import frames, values
from clustersession.rank import displays, evaluation, pinned_imports
from clustersession.runtimes.cells.messages import Cell, lacking_warning
from clustersession.runtimes.cells.worker import names
from clustersession.runtimes.cells.worker.own_modules import OwnModules


class Namespace:
    def __init__(self) -> None:
        main = types.ModuleType("__main__")  # so that its classes and functions can be pickled
        sys.modules["clustersession.runtimes.cells.worker.__main__"] = sys.modules[
            "__main__"
        ]  # keeps it alive
        sys.modules["__main__"], sys.argv = main, [""]
        self.variables = vars(main)
        self.variables.update(__builtins__=builtins, rank=0, world_size=1, device=None)
        vars(builtins).update(display=displays.display, get_ipython=_ipython)
        os.environ["MPLBACKEND"] = "module://clustersession.runtimes.cells.worker.plots"
        self._replayed = names.ReplayedNames(self.variables)
        self.modules = OwnModules(self.variables)
        by_value.send_to_spawned_processes()
        self._folder = sys.path[0]
        self._code: types.CodeType | None = None

    def run(self, cell: Cell, before: Callable[[], None] | None = None) -> Any:
        """Run the cell, and return its last value. `before` is called once it has compiled."""
        self._enter(cell.folder)
        self._replayed.forget_changed()
        self.follow_edits(cell)
        if cell.kind == "push":
            known = set(self.variables)
            pushed = _load(cell.file)
            self.variables.update(pushed)
            self._replayed.add(pushed.keys() | (self.variables.keys() - known))
            return None
        self._code = code = evaluation.compile_cell(cell.source, f"<{cell.name}>")
        if cell.may_import:
            self.modules.note_imports(cell.source)
        if "IPython" in cell.source:
            with log_and_ignore(ClusterError):  # its own import will say what is missing
                _ipython()
        if before:
            before()
        if cell.kind != "setup":
            return evaluation.last_value(code, self.variables)
        if lacking := self.lacking():
            print(lacking_warning(lacking), file=sys.stderr)
        known = set(self.variables)
        value = evaluation.last_value(code, self.variables)
        self._replayed.add(names.assigned(code) | (self.variables.keys() - known))
        return value

    def follow_edits(self, cell: Cell) -> None:
        if cell.may_import:
            importlib.invalidate_caches()
        if self.modules.follow(cell):
            self._replayed.renew()

    def lacking(self) -> tuple[str, ...]:
        """What the running cell needs, and a new rank would not have as this one does."""
        assert self._code is not None
        return self._replayed.lacking(names.needed(self._code, self.variables))

    def _enter(self, folder: str) -> None:
        """Change folder only when the notebook's has changed, so that a cell's `chdir` lasts."""
        if folder != self._folder:
            os.chdir(folder)
            sys.path[:] = [folder, *(entry for entry in sys.path if entry != self._folder)]
            self._folder = os.environ["PWD"] = folder


def _load(path: str) -> dict[str, Any]:
    import_cloudpickle()
    with open(path, "rb") as file:
        code: Code = frames.read(Code, file)
        if code.listings and code.python_version != sys.version_info[:2]:
            raise ClusterError(
                "Functions and classes can be pushed only to the notebook's own version of Python, "
                f"and this is {sys.version.split()[0]}. Define them in a --setup cell."
            )
        for name, text in code.listings.items():
            pinned_imports.list_in_tracebacks(name, text)
        importlib.invalidate_caches()
        pinned_imports.provide_imports(code.sources)
        pushed: dict[str, Any] = values.load(file)
        return pushed


def _ipython() -> Any:
    try:
        from clustersession.runtimes.cells.worker.ipython import shell
    except ImportError:
        raise ClusterError(
            f"Magics and !commands need IPython, which {sys.executable} does not have."
        ) from None
    return shell()
