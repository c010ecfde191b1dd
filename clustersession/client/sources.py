"""Collects the user's own modules that a program imports, as they are now."""

import ast
import functools
import warnings
from collections.abc import Iterable
from pathlib import Path

from clustersession.host.imports import imported_by, package_of
from clustersession.model.specs import Source


def collect(folder: str, names: Iterable[str]) -> dict[str, Source]:
    """These modules, where they lie in the folder, and all there that they import in turn."""
    sources: dict[str, Source] = {}
    wanted, seen = list(names), set()
    while wanted:
        name = wanted.pop()
        if name and name not in seen and name.partition(".")[0] != "clustersession":
            seen.add(name)
            wanted.append(name.rpartition(".")[0])
            if source := _find(folder, name):
                sources[name] = source
                wanted += imported_by(parse(source.text), package_of(name, source.path))
    return sources


@functools.lru_cache(maxsize=512)
def parse(text: bytes) -> ast.Module:
    """Code that does not parse has no imports; the rank will show what is wrong with it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _find(folder: str, name: str) -> Source | None:
    stem = Path(folder, *name.split("."))
    for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
        try:
            return Source(str(path), path.read_bytes())
        except OSError:
            continue
    return None
