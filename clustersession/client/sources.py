"""Collects the user's own modules that a program imports, as they are now."""

import ast
import functools
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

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
                wanted += imports(parse(source.text), package_of(name, source))
    return sources


@functools.lru_cache(maxsize=512)
def parse(text: bytes) -> ast.Module:
    """Code that does not parse has no imports; the rank will show what is wrong with it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def imports(tree: ast.AST, package: str = "") -> Iterator[str]:
    """Every name that may be a module, in any import statement below this node."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, (above, node.module)))
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def package_of(name: str, source: Source) -> str:
    return name if Path(source.path).name == "__init__.py" else name.rpartition(".")[0]


def _find(folder: str, name: str) -> Source | None:
    stem = Path(folder, *name.split("."))
    for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
        try:
            return Source(str(path), path.read_bytes())
        except OSError:
            continue
    return None
