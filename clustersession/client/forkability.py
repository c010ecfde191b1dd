"""Would a program notice that torch was imported before it began?

It would if it first sets a variable, changes `sys.path`, or imports or calls a library that might.
In doubt it starts cold, which costs only time.
"""

import ast
import builtins
import dis
import re
import sys
from collections.abc import Iterable, Iterator

from clustersession.client.sources import parse
from clustersession.host.imports import imported_by, package_of
from clustersession.model.specs import Source

# Read when the compiler is imported, which a fresh process does long after torch.
_COMPILER_SETTINGS = re.compile(rb"""["'](TORCHDYNAMO_|TORCHINDUCTOR_|TORCH_COMPILE_)""")
_READS = {"get", "copy", "items", "keys", "values"}
_MEDDLERS = {
    *("putenv", "unsetenv", "addsitedir", "sched_setaffinity", "setdlopenflags", "CDLL"),
    *("LoadLibrary", "exec", "__import__", "import_module", "run_path"),
}
_HARMLESS = {*sys.stdlib_module_names, *dir(builtins), "clustersession"}
# Libraries that behave the same whether torch was imported before them or after. Many do not:
# comet_ml and unsloth must come first, and others set variables that torch reads when it loads.
_ANY_ORDER = {
    *("numpy", "scipy", "pandas", "matplotlib", "PIL", "tqdm", "yaml", "click", "rich", "psutil"),
    *("einops", "safetensors", "tokenizers", "huggingface_hub", "datasets", "typing_extensions"),
    *("torchvision", "torchaudio", "torchmetrics", "timm", "transformers", "accelerate", "peft"),
    *("lightning", "pytorch_lightning", "ray", "mpi4py"),
}


def is_forkable(entries: Iterable[str], sources: dict[str, Source]) -> bool:
    """`entries` are the modules that run first, in order."""
    if any(_COMPILER_SETTINGS.search(source.text) for source in sources.values()):
        return False
    seen: set[str] = set()
    statements = (each for entry in entries for each in _statements(entry, sources, seen))
    foreign: set[str] = set()  # names bound to third-party libraries
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            if (verdict := _in_order(_absolute_imports(statement), sources)) is not None:
                return verdict
            foreign.update(_foreign_names(statement, sources))
        elif _meddles(statement) or _calls(statement, foreign):
            return False
        else:  # an import in a function or a branch may run, and torch's there may not
            others = (name for name in _absolute_imports(statement) if not _is_torch(name))
            if _in_order(others, sources) is False:
                return False
    return True


def is_function_forkable(function: object) -> bool:
    """Judge the imports in a function's own body. Pickle chooses the order of the others."""
    code = getattr(function, "__code__", None)
    steps = dis.get_instructions(code) if code else ()
    names = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    return _in_order(names, {}) is not False


def _in_order(names: Iterable[str], sources: dict[str, Source]) -> bool | None:
    """True if torch comes first, False if an unknown library does, and None if neither is there."""
    own = {name.partition(".")[0] for name in sources}
    for name in names:
        if _is_torch(name):
            return True
        top = name.partition(".")[0]
        if top and top not in own and top not in _HARMLESS and top not in _ANY_ORDER:
            return False
    return None


def _absolute_imports(statement: ast.stmt) -> Iterator[str]:
    """A relative import is of the user's own code, whose statements are looked at too."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _is_torch(module: str) -> bool:
    return module.partition(".")[0] == "torch"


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
            for module in imported_by(statement, package_of(name, source.path)):
                for inner in _statements(module, sources, seen):
                    # An import that may never run does not show that torch is there.
                    is_import = isinstance(inner, ast.Import | ast.ImportFrom)
                    if plain or not (is_import and any(map(_is_torch, imported_by(inner)))):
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
