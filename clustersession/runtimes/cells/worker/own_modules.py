"""Imports the user's own modules from the text that all ranks have, and follows their edits."""

import ast
import os
import sys
import types
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

from clustersession.host import imports
from clustersession.model.debug import log_and_ignore
from clustersession.model.specs import Source
from clustersession.rank import evaluation, pinned_imports
from clustersession.runtimes.cells.messages import Cell
from clustersession.runtimes.cells.worker import reloading
from clustersession.runtimes.cells.worker.failures import CellError

_NOT_FOLLOWED = ("clustersession", "cloudpickle")  # they come in the bundle


class OwnModules:
    """A path is the client's, except where it is called local."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._agreed: dict[str, bytes] = {}  # by path
        self._loaded: dict[str, Source] = {}  # by name, each after those that it has imported
        self._homes: dict[str, str] = {}  # by this node's copy of that folder
        self._is_behind = False
        self._pending: set[str] = set()  # stale ones that a failure has kept from being loaded
        self._from_imports: list[ast.ImportFrom] = []  # of the cells
        self._unreported: dict[str, Source] = {}
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def follow(self, cell: Cell) -> bool:
        """Load again what has been edited, and whatever has imported that. Says if it has."""
        self._homes[cell.folder] = cell.home or cell.folder
        self._agreed.update((source.path, source.text) for source in cell.modules)
        self._is_behind |= bool(cell.modules)
        if not self._is_behind:
            return False
        stale = self._stale()
        before = {name: vars(sys.modules[name]).copy() for name in stale}
        self._pending = set(stale)
        try:
            for name in stale:
                self._reload(name)
                self._pending.remove(name)
        finally:
            reloading.rebind(self._variables, self._from_imports, before)
        self._is_behind = False
        return bool(stale)

    def note_imports(self, source: str) -> None:
        """Of a cell that has compiled."""
        tree = compile(source, "", "exec", ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        self._from_imports += (it for it in ast.walk(tree) if isinstance(it, ast.ImportFrom))

    def take_unreported(self) -> tuple[Source, ...]:
        unreported, self._unreported = self._unreported, {}
        return tuple(unreported.values())

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        is_followed = name.partition(".")[0] not in _NOT_FOLLOWED
        if not (is_followed and spec and spec.origin and type(spec.loader) is SourceFileLoader):
            return spec
        if home_path := self._home_path(spec.origin):
            spec.loader = _OwnLoader(name, spec.origin, self, home_path)
        return spec

    def run(
        self, module: types.ModuleType, local_path: str, path: str, *, again: bool = False
    ) -> None:
        text = self._agreed.get(path)
        if text is None:
            with open(local_path, "rb") as file:
                text = file.read()
        code = pinned_imports.compiled(Source(local_path, text))
        if again:
            reloading.run_again(module, code)
        else:
            exec(code, vars(module))
        self._loaded.pop(module.__name__, None)
        self._loaded[module.__name__] = Source(path, text)
        if path not in self._agreed:
            self._unreported[path] = Source(path, text)

    def _home_path(self, local_path: str) -> str | None:
        """None for a library, and for a file that only the node has."""
        local_path = os.path.abspath(local_path)
        if imports.is_library(local_path):
            return None
        for folder, home in self._homes.items():
            if local_path.startswith(f"{folder}/"):
                return home + local_path.removeprefix(folder)
        return local_path if all(it == home for it, home in self._homes.items()) else None

    def _stale(self) -> list[str]:
        loaded = {name: it for name, it in self._loaded.items() if name in sys.modules}
        stale = {n for n, it in loaded.items() if self._agreed.get(it.path, it.text) != it.text}
        stale |= self._pending
        needs = {n: set(_imported(n, it)) for n, it in loaded.items() if stale and n not in stale}
        while more := {name for name, used in needs.items() if used & stale} - stale:
            stale |= more
        return self._in_order([name for name in loaded if name in stale])

    def _in_order(self, stale: list[str]) -> list[str]:
        """As they were loaded, except that an import which an edit has added comes first."""
        seen: set[str] = set()

        def with_needs(name: str) -> Iterator[str]:
            if name in seen:
                return
            seen.add(name)
            then = self._loaded[name]
            now = Source(then.path, self._agreed.get(then.path, then.text))
            later = set(stale[stale.index(name) :])
            circular = later.intersection(_imported(name, then))
            needs = set(_imported(name, now)) - circular
            for need in stale:
                if need in needs and not name.startswith(f"{need}."):
                    yield from with_needs(need)
            yield name

        return [each for name in stale for each in with_needs(name)]

    def _reload(self, name: str) -> None:
        module, path = sys.modules[name], self._loaded[name].path
        try:
            self.run(module, str(module.__file__), path, again=True)
        except Exception as error:
            raise CellError(
                f"{evaluation.describe(error)}After an edit, {path} cannot be loaded, so the cell "
                "has not run. The ranks keep their variables. Mend the file or, if it can be "
                "imported only once in a process, use `%cluster reset`."
            ) from None


class _OwnLoader(SourceFileLoader):
    def __init__(self, name: str, local_path: str, modules: OwnModules, path: str) -> None:
        super().__init__(name, local_path)
        self._modules, self._home_path = modules, path

    def exec_module(self, module: types.ModuleType) -> None:
        self._modules.run(module, self.path, self._home_path)


def _imported(name: str, source: Source) -> Iterator[str]:
    with log_and_ignore(SyntaxError, ValueError):  # loading it will tell
        tree = ast.parse(source.text)
        yield from imports.imported_by(tree, imports.package_of(name, source.path))
