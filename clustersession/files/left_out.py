"""Why a file that a job has missed on a node was not copied there."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from clustersession.files.credentials import is_credential_path
from clustersession.files.workdir import ignoring_rule
from clustersession.model.debug import log_and_ignore
from clustersession.model.evidence import MissingFile, RaisedError
from clustersession.model.specs import Program

_MISSING = re.compile(
    r"(?i)no such|not (be )?found|not exist|cannot (open|find)|not a (local|valid)"
)
_WORD = re.compile(r"""[^\s'"`()\[\]<>,;:=]+""")
_LITERAL = re.compile(r"""["']([\w./-][^\s"']*)["']""")
_MOST_CANDIDATES = 300


def find_missing(
    errors: Sequence[RaisedError], output: str, program: Program, copy: str, sent: Iterable[str]
) -> MissingFile | None:
    """`copy` is where the node has the job's folder, and `sent` are the paths of uploads."""
    home, uploaded = program.folder, tuple(os.path.join(program.folder, path) for path in sent)
    named = [path for error in errors for path in _named_by(error, program)]
    named += [
        word for line in output.splitlines() if _MISSING.search(line) for word in _words(line)
    ]
    for is_in_error, paths in ((True, named), (False, _named_in_script(program))):
        for path in list(dict.fromkeys(paths))[:_MOST_CANDIDATES]:
            here = os.path.normpath(os.path.join(home, path))
            # A copy's path is a folder of the node's, followed by the whole path from here.
            here = here.removeprefix(copy.removesuffix(home))
            is_inside = here.startswith(f"{home}/")
            if not (is_in_error or is_inside) or (not is_in_error and here.startswith(uploaded)):
                continue
            if os.path.exists(here) and (reason := _reason(home, here, path in _subjects(errors))):
                shown = os.path.relpath(here, home) if is_inside else here
                return MissingFile(shown, reason, is_in_error)
    return None


def _reason(home: str, path: str, is_missed: bool) -> str | None:
    if not path.startswith(f"{home}/"):
        return f"it lies outside {home}, which alone is copied" if is_missed else None
    relative = os.path.relpath(path, home)
    if is_credential_path(relative):
        return "its name is that of a credential"
    return ignoring_rule(home, relative)


def _subjects(errors: Iterable[RaisedError]) -> list[str]:
    return [error.subject for error in errors if error.is_a("FileNotFoundError")]


def _named_by(error: RaisedError, program: Program) -> Iterator[str]:
    if error.is_a("ImportError", "ModuleNotFoundError"):
        names = re.findall(r"'([\w.]+)'", error.message)[::-1]  # of `cannot import a from b` too
        for folder in (os.path.dirname(program.target), ""):
            stem = os.path.join(program.folder, folder, *".".join(names).split("."))
            yield from (stem, *glob.glob(f"{glob.escape(stem)}.*"))
    elif error.is_a("FileNotFoundError") or _MISSING.search(error.message):
        yield from filter(None, [error.subject, *re.findall(r"'([^']+)'", error.message)])
        yield from _words(error.message)


def _words(text: str) -> list[str]:
    return [word.rstrip(".") for word in _WORD.findall(text) if re.search(r"\w[/.]\w|\w/", word)]


def _named_in_script(program: Program) -> Iterator[str]:
    """A pattern that matches nothing raises no error that names it."""
    names = [word for argument in program.args for word in _WORD.findall(str(argument))]
    if program.kind == "script":
        with log_and_ignore(OSError), open(program.target, errors="replace") as file:
            names += _LITERAL.findall(file.read())
    for name in names[:_MOST_CANDIDATES]:
        if "*" in name and "**" not in name:
            yield next(glob.iglob(name, root_dir=program.folder), ".")
        else:
            yield name
