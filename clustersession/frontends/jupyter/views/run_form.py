"""The form for a new job: its fields, what they hold for running a job again, and their meaning."""

import itertools
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from clustersession.frontends.jupyter.views.actions import whole_number
from clustersession.frontends.jupyter.views.forms import FieldError, in_form_words
from clustersession.frontends.jupyter.views.messages import Field
from clustersession.model import registry
from clustersession.model.errors import BadInput
from clustersession.model.specs import ELASTIC_VARIABLE, JobSpec
from clustersession.providers.options import split_words

_FIELDS = (
    Field("script", "Script", "train.py", main=True, help="From the folder that Jupyter serves."),
    Field("args", "Arguments", "--lr 0.01", main=True),
    Field("nodes", "Nodes to use", "all", main=True, help="A number, or a range such as 1:4."),
    Field("runtime", "Runtime", "ddp", "choice", main=True),
    Field("name", "Job's name", "the script's"),
    Field("ranks_per_node", "Ranks a node", "as the session", "number"),
    Field("env", "Variables", "NAME=VALUE"),
    Field("max_restarts", "Restarts at most", "", "number"),
    Field("python", "Python", "as the session"),
    Field("folder", "Folder to run in", "the script's"),
    Field("module", "It is a module", "", "switch"),
    Field("program", "It is not Python", "", "switch"),
)
_NOT_FOR_THE_FORM = ("cells", "roles")  # runtimes that need more than a name
_SUGGESTED_SCRIPTS = 200
_SEARCHED_FOLDERS = 200


@dataclass(frozen=True)
class RunArguments:
    target: str | list[str]
    folder: str
    options: dict[str, Any]  # for `Session.run`


def fields(root: Path, earlier: JobSpec | None) -> tuple[Field, ...]:
    values = {} if earlier is None else _values_of(earlier, root)
    suggestions = {
        "script": tuple(itertools.islice(_scripts(root), _SUGGESTED_SCRIPTS)),
        "runtime": tuple(n for n in registry.names("runtimes") if n not in _NOT_FOR_THE_FORM),
    }
    return tuple(
        replace(each, value=values.get(each.name, ""), suggestions=suggestions.get(each.name, ()))
        for each in _FIELDS
    )


def read(typed: Mapping[str, str], root: Path, earlier: JobSpec | None) -> RunArguments:
    """What the form has no field for stays as in the earlier job. Raises FieldError."""
    given = {name: text.strip() for name, text in typed.items() if text.strip()}
    if "script" not in given:
        raise FieldError("Name the script to run.", "script")
    options = {} if earlier is None else _settings_of(earlier)
    for name, parse in _PARSERS.items():
        try:
            options.update({name: parse(given[name])} if name in given else {})
        except BadInput as error:
            raise FieldError(str(error), name) from None
    script, folder = given["script"], _within(root, given.get("folder", ""))
    if not folder.is_dir():
        raise FieldError(f"There is no folder {folder}.", "folder")
    if given.get("program") == "yes":
        return RunArguments([script], str(folder), options)
    if given.get("module") == "yes":
        return RunArguments(script, str(folder), {**options, "module": True})
    path = _within(root, script)
    if "folder" not in given and path.parent.is_dir():
        folder = path.parent
    return RunArguments(str(path), str(folder), options)


def refusal(error: BadInput) -> FieldError:
    """An error of `Session.run`, beside the field that it is about."""
    message = in_form_words(str(error), _FIELDS)
    named = (each.name for each in _FIELDS if f"“{each.label}”" in message)
    topics = {"script": "script", "module": "script", "program": "script", "runtime": "runtime"}
    topics |= {"interpreter": "python", "node": "nodes"}
    mentioned = (field for word, field in topics.items() if word in message)
    return FieldError(message, next(itertools.chain(named, mentioned), None))


def _within(root: Path, text: str) -> Path:
    return Path(os.path.abspath(root / os.path.expanduser(text)))


def _scripts(root: Path) -> Iterator[str]:
    for folder, inner, files in itertools.islice(os.walk(root), _SEARCHED_FOLDERS):
        is_environment = "pyvenv.cfg" in files or "conda-meta" in inner
        is_deep = len(Path(folder).relative_to(root).parts) >= 2
        inner[:] = [] if is_environment or is_deep else sorted(n for n in inner if n[0] not in "._")
        for name in sorted(files):
            if name.endswith(".py") and name[0] not in "._":
                yield os.path.relpath(Path(folder, name), root)


def _values_of(spec: JobSpec, root: Path) -> dict[str, str]:
    program = spec.program
    is_code = program.kind in ("function", "cell")
    if is_code or spec.runtime in _NOT_FOR_THE_FORM:
        what = f"a {program.kind}" if is_code else f"with {spec.runtime}"
        raise BadInput(f"That job ran {what}, so it can only be run again where it was started.")

    def shown(path: str) -> str:
        return os.path.relpath(path, root) if Path(path).is_relative_to(root) else path

    is_script = program.kind == "script"
    usual_folder = Path(program.target).parent if is_script else root
    return {
        "script": shown(program.target) if is_script else program.target,
        "args": shlex.join(program.args),
        "nodes": ":".join(map(str, dict.fromkeys(spec.size or ()))),
        "runtime": spec.runtime,
        "name": "" if spec.name == Path(program.target).name else spec.name,
        "ranks_per_node": str(spec.ranks_per_node or ""),
        "env": " ".join(name for name in program.env if name != ELASTIC_VARIABLE),
        "max_restarts": "" if spec.max_restarts is None else str(spec.max_restarts),
        "python": program.python or "",
        "folder": "" if Path(program.folder) == usual_folder else shown(program.folder),
        "module": "yes" if program.kind == "module" else "",
        "program": "yes" if program.kind == "argv" else "",
    }


def _settings_of(spec: JobSpec) -> dict[str, Any]:
    names = ("resume_args", "outputs", "grace", "signal", "hang_timeout")
    settings = {name: getattr(spec, name) for name in names}
    return {**settings, "elastic": ELASTIC_VARIABLE not in spec.program.env}


def _size(text: str) -> tuple[int, int] | None:
    fewest, _, most = text.partition(":")
    return (
        None
        if text == "all"
        else (whole_number(fewest.strip()), whole_number((most or fewest).strip()))
    )


def _variables(text: str) -> dict[str, str]:
    pairs = [word.partition("=") for word in split_words(text)]
    if bare := next((name for name, equals, _ in pairs if not equals), None):
        raise BadInput(f"Give {bare} its value, as in {bare}=1. Values are never stored.")
    return {name: value for name, _, value in pairs}


_PARSERS: dict[str, Callable[[str], object]] = {
    "args": split_words,
    "nodes": _size,
    "runtime": str,
    "name": str,
    "ranks_per_node": whole_number,
    "env": _variables,
    "max_restarts": whole_number,
    "python": str,
}
