"""What a module's source imports, and whether a file is the user's own."""

import ast
import os
import sysconfig
from collections.abc import Iterator


def imported_by(tree: ast.AST, package: str = "") -> Iterator[str]:
    """Every name that may be a module, in any import statement below this node."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, (above, node.module)))
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def package_of(name: str, path: str) -> str:
    return name if os.path.basename(path) == "__init__.py" else name.rpartition(".")[0]


def is_library(path: str) -> bool:
    standard = sysconfig.get_path("stdlib")
    return "-packages" in path or path.startswith(standard) or path.endswith(".zip")
