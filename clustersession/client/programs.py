"""Turns what `run` was given into a program and its code, or says what is wrong with it."""

import functools
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from clustersession.client import sources
from clustersession.client.forkability import is_forkable, is_function_forkable
from clustersession.client.packed_code import PackedCode
from clustersession.host.imports import imported_by
from clustersession.model import checks
from clustersession.model.errors import BadInput
from clustersession.model.specs import Code, Program, SessionSpec, Source
from clustersession.model.words import suggestion
from clustersession.protocol import frames

Target = checks.PathLike | Sequence[checks.PathLike] | Callable[..., Any]

# In a function that imports torch itself, these mean that it wants to set them first.
_IMPORT_SETTINGS = re.compile(rb"(OMP|MKL|OPENBLAS)_NUM_THREADS|CUDA_VISIBLE_DEVICES|_ALLOC_CONF")


def prepare(
    target: Target,
    args: Any,
    module: bool,
    base: Program,
    session: SessionSpec,
    keywords: Mapping[str, Any],
) -> tuple[Program, PackedCode]:
    """`base` has the settings that do not depend on the target. In the result, `warm` says
    whether a fork would make no difference.
    """
    if callable(target):
        return _function(target, args, keywords, base)
    program, code = _program(target, checks.words(args, "args"), module, base, session)
    return program, PackedCode(code)


def _program(
    target: checks.PathLike | Sequence[checks.PathLike],
    args: tuple[str, ...],
    module: bool,
    base: Program,
    session: SessionSpec,
) -> tuple[Program, Code]:
    # Under another environment, only the node can tell what is there.
    ours = session.python == sys.executable and not (base.python or session.setup or session.remote)
    if module:
        return _module(target, replace(base, args=args), {**session.env, **base.env}, ours)
    if isinstance(target, str | os.PathLike):
        if not os.path.isdir(base.folder) and not os.path.exists(target):  # only the nodes have it
            path = os.path.join(base.folder, target)
            return replace(base, kind="script", target=path, args=args), Code()
        return _script(target, replace(base, args=args))
    argv = checks.words(target, "target") + args
    if not argv:
        raise BadInput("There is nothing to run: the list of words is empty.")
    if not session.setup and not session.remote:
        name = os.path.join(base.folder, argv[0]) if "/" in argv[0] else argv[0]
        checks.program_on_path(name, "The program", {**session.env, **base.env}.get("PATH"))
    return replace(base, kind="argv", target=argv[0], args=argv[1:]), Code()


def _script(target: checks.PathLike, base: Program) -> tuple[Program, Code]:
    given = Path(target).expanduser()
    path = Path(base.folder, given)
    path = Path(
        os.path.abspath(given if os.path.exists(given) and not os.path.exists(path) else path)
    )
    try:
        script = Source(str(path), path.read_bytes())
    except FileNotFoundError:
        near = suggestion(path.name, (other.name for other in path.parent.glob("*.py")))
        hint = "; its arguments go in args=[...]." if " " in path.name and near == "." else near
        raise BadInput(f"There is no script {path}{hint}") from None
    except OSError as error:
        raise BadInput(f"Cannot read the script {path}: {error.strerror}.") from None
    if path.suffix in (".sh", ".ipynb") or b"\0" in script.text:
        raise BadInput(f"{path} is not a Python script; give another program as a list of words.")
    imported = imported_by(sources.parse(script.text))
    code = {**sources.collect(str(path.resolve().parent), imported), "__main__": script}
    warm = is_forkable(["__main__"], code)
    return replace(base, kind="script", target=str(path), warm=warm), Code(code)


def _module(name: object, base: Program, env: dict[str, str], ours: bool) -> tuple[Program, Code]:
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name):
        raise BadInput(f"With module=True, give a module's name such as 'pkg.train', not {name!r}.")
    entries = [name, f"{name}.__main__"]
    code = sources.collect(base.folder, entries)
    own = any(entry in code for entry in entries)
    if not own and ours and "PYTHONPATH" not in env and not _is_installed(name, base.folder):
        raise BadInput(f"There is no module {name!r}, in {base.folder} or installed.")
    warm = own and is_forkable(entries, code)
    return replace(base, kind="module", target=name, warm=warm), Code(code)


def _is_installed(name: str, folder: str) -> bool:
    top = name.partition(".")[0]
    if PathFinder.find_spec(top, [folder]):
        return Path(folder, *name.split(".")).is_dir()
    return any(finder.find_spec(top, None) for finder in sys.meta_path)


def _function(
    function: Callable[..., Any], args: Any, keywords: Mapping[str, Any], base: Program
) -> tuple[Program, PackedCode]:
    from clustersession.client import pickling

    name = getattr(function, "__name__", type(function).__name__)
    if not isinstance(args, tuple | list):
        raise BadInput(f"args must be a list of the function's arguments, not {args!r:.80}.")
    parts = {f"its argument {number}": value for number, value in enumerate(args, start=1)}
    parts.update({f"its argument {key}": value for key, value in keywords.items()})
    parts.update(pickling.variables(function))
    called = functools.partial(function, **keywords) if keywords else function
    code = pickling.pack((called, tuple(args)), name, parts, function, limit=frames.MAX_BYTES)
    warm = is_function_forkable(function) and not _IMPORT_SETTINGS.search(code.without_data)
    return replace(base, kind="function", target=name, warm=warm), code
