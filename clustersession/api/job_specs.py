"""Turns the arguments of `run` into a job's spec and code, or says what is wrong with them."""

import os
import re
import reprlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from clustersession.client import programs
from clustersession.client.packed_code import PackedCode
from clustersession.client.runtimes import ConfiguredRuntime, choose_runtime
from clustersession.model import checks
from clustersession.model.durations import Duration, seconds
from clustersession.model.errors import BadInput
from clustersession.model.specs import ELASTIC_VARIABLE, JobSpec, Program, SessionSpec
from clustersession.model.words import printable

LONGEST_NAME = 200
_BREAKPOINT = re.compile(rb"^[^#\n]*\b(breakpoint|set_trace)\(", re.MULTILINE)
_LONGEST_ARGS_TEXT = 2000  # it is in every snapshot


@dataclass(frozen=True)
class RunOptions:
    """As `Session.run` describes them, and not checked yet."""

    args: Sequence[Any]
    name: str | None
    runtime: str | ConfiguredRuntime
    module: bool
    nodes: int | tuple[int, int] | None
    ranks_per_node: int | None
    env: Mapping[str, object] | None
    python: checks.PathLike | None
    max_restarts: int | None
    resume_args: Sequence[Any]
    outputs: Sequence[checks.PathLike]
    warm: bool | Literal["auto"]
    grace: Duration
    signal: str | int
    hang_timeout: Duration | None
    elastic: bool


def prepare(
    session: SessionSpec,
    folder: str,
    target: programs.Target,
    given: RunOptions,
    keywords: Mapping[str, Any],
) -> tuple[JobSpec, PackedCode]:
    """`keywords` are further arguments of a function."""
    args, python, warm = given.args, given.python, given.warm
    if not isinstance(given.elastic, bool):
        raise BadInput(f"elastic must be True or False, not {given.elastic!r}.")
    if warm not in (True, False, "auto"):
        raise BadInput(f"warm must be True, False or 'auto', not {warm!r}.")
    if python is not None and not session.setup and not session.remote:
        python = checks.program_on_path(python, "The interpreter")
    other_python = None if python in (None, session.python) else str(python)
    runtime, options = choose_runtime(given.runtime, target, other_python)
    variables = checks.environment(given.env) | ({} if given.elastic else {ELASTIC_VARIABLE: "0"})
    base = Program("argv", "", (), folder, other_python, variables, home=folder)
    configured = isinstance(given.runtime, ConfiguredRuntime) and given.runtime
    if configured and callable(target) and isinstance(args, tuple | list):
        args, to_fill = configured._split_arguments(args)
        base = replace(base, args=to_fill)
    program, code = programs.prepare(target, args, given.module, base, session, keywords)
    forks = (program.warm if warm == "auto" else warm) and program.kind != "argv"
    text = _call_text(given.args, keywords) if callable(target) else shlex.join(program.args)
    spec = JobSpec(
        name=job_name(given.name) or printable(Path(program.target).name),
        program=replace(
            program, warm=bool(forks) and other_python is None, has_breakpoint=_has_breakpoint(code)
        ),
        runtime=runtime,
        size=_size(given.nodes),
        ranks_per_node=checks.ranks_per_node(given.ranks_per_node),
        max_restarts=checks.optional_number(given.max_restarts, "max_restarts", 0),
        resume_args=checks.words(given.resume_args, "resume_args"),
        outputs=tuple(_within(folder, path) for path in checks.words(given.outputs, "outputs")),
        signal=checks.signal_name(given.signal),
        grace=seconds(given.grace, "grace"),
        hang_timeout=_hang_timeout(given.hang_timeout),
        options=options,
        args_text=shortened(text, _LONGEST_ARGS_TEXT),
    )
    return spec, code


def job_name(given: object) -> str | None:
    if given is None:
        return None
    if not (isinstance(given, str) and given.strip() and given.isprintable()):
        raise BadInput(f"A job's name must be one line of text, not {given!r:.80}.")
    if len(given) > LONGEST_NAME:
        raise BadInput(f"A job's name can have {LONGEST_NAME} characters, not {len(given):,}.")
    return given


def shortened(text: str, most: int) -> str:
    line = " ".join(printable(text).splitlines()).replace("\t", " ")
    return line if len(line) <= most else f"{line[: most - 3]}..."


def _has_breakpoint(packed: PackedCode) -> bool:
    """A function that was typed at a prompt has no source, but its code names what it calls."""
    texts = [source.text for source in packed.code.sources.values()]
    function = packed.without_data
    names = (b"breakpoint", b"set_trace")
    suspects = (text for text in texts if any(name in text for name in names))
    return any(map(_BREAKPOINT.search, suspects)) or any(name in function for name in names)


def _call_text(args: Sequence[Any], keywords: Mapping[str, Any]) -> str:
    named = (f"{name}={reprlib.repr(value)}" for name, value in keywords.items())
    return ", ".join([*map(reprlib.repr, args), *named])


def _within(folder: str, path: str) -> str:
    """Relative, if it lies in the folder, since that may be elsewhere on a node."""
    return os.path.relpath(path, folder) if Path(path).is_relative_to(folder) else path


def _hang_timeout(given: Duration | None) -> float | None:
    if given is not None and seconds(given, "hang_timeout") < 1:
        raise BadInput(f"hang_timeout must be 1 s or more, not {given!r}; None never ends a hang.")
    return None if given is None else seconds(given, "hang_timeout")


def _size(nodes: Any) -> tuple[int, int] | None:
    if nodes is None:
        return None
    pair = nodes if isinstance(nodes, tuple | list) and len(nodes) == 2 else (nodes, nodes)
    fewest, most = (checks.whole_number(number, "nodes", 1) for number in pair)
    if fewest > most:
        raise BadInput(f"nodes must run from the fewest to the most, not from {fewest} to {most}.")
    return fewest, most
