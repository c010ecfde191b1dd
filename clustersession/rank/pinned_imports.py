"""Imports the job's own modules as they were when it started, whatever has been edited since."""

import importlib.util
import io
import linecache
import os
import sys
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

from clustersession.model.specs import Source
from clustersession.rank.except_clauses import compile_with_hook


def compiled(source: Source) -> types.CodeType:
    code = compile_with_hook(source.text, source.path)
    list_in_tracebacks(source.path, importlib.util.decode_source(source.text))
    return code


def list_in_tracebacks(path: str, text: str) -> None:
    linecache.cache[path] = (len(text), None, io.StringIO(text).readlines(), path)


def freeze_imports(sources: dict[str, Source]) -> None:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder(sources))


def provide_imports(sources: dict[str, Source]) -> None:
    """Only for the modules that are not found here."""
    if sources:
        sys.meta_path.insert(sys.meta_path.index(PathFinder) + 1, _Finder(sources))


class _Loader(SourceFileLoader):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source.path)
        self._source = source

    def get_code(self, fullname: str) -> types.CodeType:
        return compiled(self._source)


class _Finder:
    def __init__(self, sources: dict[str, Source]) -> None:
        self._sources = sources

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        source = self._sources.get(name)
        if source is None:
            return None
        found = PathFinder.find_spec(name, path)
        if found and found.origin and not _same_file(found.origin, source.path):
            return None  # the script has changed sys.path, and means another file
        return importlib.util.spec_from_file_location(
            name, source.path, loader=_Loader(name, source)
        )


def _same_file(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)
