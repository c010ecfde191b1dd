"""Would a program notice that torch was imported before it began?

It would if it prepares the ground for that import: by setting a variable, changing `sys.path`, or
calling a library that might. In doubt it starts cold, which costs only time.
"""

import ast
import builtins
import re
import sys
from collections.abc import Iterable, Iterator

from clustersession.client.sources import imports, package_of, parse
from clustersession.model.specs import Source

# Read when the compiler is imported, which a fresh process does long after torch.
_COMPILER_SETTINGS = re.compile(rb"""["'](TORCHDYNAMO_|TORCHINDUCTOR_|TORCH_COMPILE_)""")
_READS = {"get", "copy", "items", "keys", "values"}
_MEDDLERS = {
    *("putenv", "unsetenv", "addsitedir", "sched_setaffinity", "setdlopenflags", "CDLL"),
    *("LoadLibrary", "exec", "__import__", "import_module", "run_path"),
}
_HARMLESS = {*sys.stdlib_module_names, *dir(builtins), "clustersession"}


def is_forkable(entries: Iterable[str], sources: dict[str, Source]) -> bool:
    """`entries` are the modules that run first, in order."""
    if any(_COMPILER_SETTINGS.search(source.text) for source in sources.values()):
        return False
    seen: set[str] = set()
    statements = (each for entry in entries for each in _statements(entry, sources, seen))
    foreign: set[str] = set()  # names bound to third-party libraries
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            if any(name.partition(".")[0] == "torch" for name in imports(statement)):
                return True
            foreign.update(_foreign_names(statement, sources))
        elif _meddles(statement) or _calls(statement, foreign):
            return False
    return True


def _statements(name: str, sources: dict[str, Source], seen: set[str]) -> Iterator[ast.stmt]:
    """A module's top level, with the user's own modules spliced in where they are imported."""
    if name in seen or not name:
        return
    seen.add(name)
    yield from _statements(name.rpartition(".")[0], sources, seen)
    if source := sources.get(name):
        for statement in parse(source.text).body:
            yield statement
            plain = isinstance(statement, ast.Import | ast.ImportFrom)
            for module in imports(statement, package_of(name, source)):
                for inner in _statements(module, sources, seen):
                    # An import that may never run does not show that torch is there.
                    if plain or not isinstance(inner, ast.Import | ast.ImportFrom):
                        yield inner


def _foreign_names(statement: ast.Import | ast.ImportFrom, sources: dict[str, Source]) -> set[str]:
    if isinstance(statement, ast.ImportFrom) and statement.level:
        return set()
    names = set()
    for alias in statement.names:
        module = (getattr(statement, "module", None) or alias.name).partition(".")[0]
        if module not in _HARMLESS and module not in sources:
            names.add(alias.asname or alias.name.partition(".")[0])
    return names


def _meddles(statement: ast.stmt) -> bool:
    reads: set[ast.AST] = set()
    for node in ast.walk(statement):  # parents come before their children
        match node:
            case ast.Subscript(value, ctx=ast.Load()):
                reads.add(value)
            case ast.Compare(comparators=others):
                reads.update(others)
            case ast.Attribute(value, attr) if attr in _READS:
                reads.add(value)
            case ast.Attribute(ast.Name("sys"), "path" | "modules" | "meta_path"):
                if node not in reads:
                    return True
            case ast.Attribute(attr=name) | ast.Name(name):
                if name in _MEDDLERS or (name in ("environ", "environb") and node not in reads):
                    return True
    return False


def _calls(statement: ast.stmt, foreign: set[str]) -> bool:
    """Whether it calls a third-party library at once, as `load_dotenv()` does."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return "dotenv" in ast.dump(statement)
    calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    return any(isinstance(n, ast.Name) and n.id in foreign for f in calls for n in ast.walk(f))
