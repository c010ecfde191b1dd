"""The line of shell that turns a host's `sh` into a Python that waits for our bootstrap.

A provider only runs `sh`, a word that every login shell reads alike. All else is sent to that
shell's input, so nothing of the user's is ever quoted for csh or fish.
"""

import shlex
from dataclasses import dataclass

from clustersession.model.specs import SessionSpec

# Any Python can parse this, so one that is too old can say so.
_FIRST_STAGE = (
    "import os,sys;"
    "sys.version_info<(3,10) and sys.exit("
    "'%s is Python %d.%d, and a node needs 3.10 or newer'"
    "%((sys.executable,)+sys.version_info[:2]));"
    "sys.path[:]=filter(None,sys.path);"
    "os.write(1,(sys.argv[1]+' python\\n').encode());"
    "stdin=sys.stdin.buffer;"
    "exec(stdin.read(int(stdin.readline())))"
)
_ADVICE = "Pass python= or setup= to choose another environment"
_HOMELESS = " (this node does not share your folder, whose files are copied only after setup)"
_FIT = "import sqlite3, sys; sys.exit(sys.version_info < (3, 10))"
_PYTHONS = "python3 python3.14 python3.13 python3.12 python3.11 python3.10"


@dataclass(frozen=True)
class Arrival:
    """What the bootstrap found. With it, a later link can skip `setup`."""

    cached: bool
    host: str
    base: str
    copies: str  # where copies of working folders go
    interpreter: str
    env: dict[str, str]  # what that interpreter may need in order to start


def for_node(spec: SessionSpec, marker: str, known: Arrival | None) -> bytes:
    if known:
        exports = [f"export {name}={shlex.quote(value)}" for name, value in known.env.items()]
        script = _with_python([*exports, f"python={shlex.quote(known.interpreter)}"], marker)
        return _line(spec.wrapper, marker, script)
    lines = ["before=$(command -v python3)", f"python={_path(spec.python)}"]
    if spec.setup:
        lines[1:1] = _setup(spec, '{ echo "setup failed$homeless" >&2; exit 1; }')
    if not spec.python_given:
        lines.append(
            '[ -x "$python" ] && [ "$before" = "$(command -v python3)" ] || python=python3'
        )
    return _line(spec.wrapper, marker, _with_python(lines, marker), login=bool(spec.setup))


def for_mark(spec: SessionSpec, marker: str, mark: str) -> bytes:
    """The first call leaves a mark where our files go, and the next takes it away.

    Each also says when its PID 1 began, which tells one namespace of processes from another.
    """
    chosen = spec.env.get("CLUSTERSESSION_TMP")
    folder = shlex.quote(chosen) if chosen else '"${CLUSTERSESSION_TMP:-/tmp}"'
    script = (
        'stat=$(cat /proc/1/stat 2>/dev/null); set -- ${stat##*) }; began="${20}"; '
        f"if rmdir {folder}/{mark} 2>/dev/null; then echo {marker} found $began; "
        f"else umask 077; mkdir -p {folder}/{mark}; echo {marker} left $began; fi"
    )
    return _line(spec.wrapper, marker, script)


def for_login_host(spec: SessionSpec, marker: str) -> bytes:
    """Any Python that is new enough will do, and a `setup` meant for the nodes may fail here."""
    search = (
        f"for python in {_path(spec.python)} {_PYTHONS}; do "
        f'"$python" -c {shlex.quote(_FIT)} </dev/null 2>/dev/null && break; python=python3; done'
    )
    lines = [*_setup(spec, "true"), search] if spec.setup else [search]
    return _line((), marker, _with_python(lines, marker), login=True)


def hop_to(host: str, marker: str) -> bytes:
    """One name often stands for several login hosts, and a controller is on just one of them."""
    greet, name = f"echo {marker} arrived", shlex.quote(host)
    hop = f"exec ssh -T -o BatchMode=yes -- {name} '{greet}; exec sh'"
    return f'if [ "$(uname -n)" = {name} ]; then {greet}; else {hop}; fi\n'.encode()


def _setup(spec: SessionSpec, on_failure: str) -> list[str]:
    return [
        f"cd {shlex.quote(spec.workdir or spec.origin)} 2>/dev/null ||",
        f"homeless={shlex.quote(_HOMELESS)}",
        f"{{\n{spec.setup}\n}} </dev/null >&2 || {on_failure}",  # our streams stay ours
    ]


def _with_python(lines: list[str], marker: str) -> str:
    check = (
        f'command -v "$python" >/dev/null || {{ echo "it has no $python. {_ADVICE}" >&2; exit 1; }}'
    )
    return "\n".join([*lines, check, f'exec "$python" -c {shlex.quote(_FIRST_STAGE)} {marker}'])


def _line(wrapper: tuple[str, ...], marker: str, script: str, login: bool = False) -> bytes:
    if login:  # conda and `module` exist only in such a shell
        script = f"exec bash -lc {shlex.quote(script)}"
    argv = [*wrapper, "sh", "-c", f"echo {marker} inside\n{script}"]
    return f"exec {shlex.join(argv)}\n".encode(errors="surrogateescape")


def _path(path: str) -> str:
    return f'"$HOME"/{shlex.quote(path[2:])}' if path.startswith("~/") else shlex.quote(path)
