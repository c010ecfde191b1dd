"""Checks of arguments, each with one sentence for what is wrong."""

import operator
import os
import re
import shutil
import signal
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import BadInput

PathLike = str | os.PathLike[str]
MOST_NODES = 10_000
MOST_RANKS_PER_NODE = 1024
MOST_RANKS = 1 << 17
_MOST_EXEC_BYTES = 128 << 10  # Linux's limit for one argument or variable, with its final NUL


def whole_number(value: Any, what: str, least: int, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < least:
        raise BadInput(f"{what} must be a whole number, {least} or more, not {value!r}.")
    if most is not None and number > most:
        raise BadInput(f"{what} can be at most {most:,}, not {number:,}.")
    return number


def optional_number(value: Any, what: str, least: int, most: int | None = None) -> int | None:
    return None if value is None else whole_number(value, what, least, most)


def ranks_per_node(value: Any) -> int | None:
    return optional_number(value, "ranks_per_node", 1, MOST_RANKS_PER_NODE)


def rank_list(text: str, what: str) -> list[int]:
    ranks: list[int] = []
    for part in text.strip("[]() ,").split(","):
        found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part.strip())
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (1, 0)
        if not first <= last < MOST_RANKS or len(ranks) > MOST_RANKS:
            raise BadInput(f"{what} must be numbers and ranges such as 0,2-3, not {text!r}.")
        ranks += range(first, last + 1)
    return ranks


def session_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,59}", name):
        raise BadInput(
            f"{name!r} cannot be a session's name: use up to 60 letters, digits, '-', '_' and '.', "
            "beginning with a letter or digit."
        )
    return name


def words(values: Any, what: str) -> tuple[str, ...]:
    """An argv. Numbers and paths are welcome, and one string is not, since no shell splits it."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise BadInput(f"{what} must be a list, such as ['--epochs', '3'], not {values!r}.")
    texts = tuple(_text(value, what) for value in values)
    for text in texts:
        _check_length(text, f"A word of {what}")
    return texts


def environment(env: object) -> dict[str, str]:
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise BadInput(f"env must be a dict of names and values, not a {type(env).__name__}.")
    for name in env:
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            shown = re.sub(r"(?s)=.+", "=...", name) if isinstance(name, str) else name
            raise BadInput(f"{shown!r} cannot be the name of an environment variable.")
    variables = {name: _variable(name, value) for name, value in env.items()}
    for name, value in variables.items():
        _check_length(f"{name}={value}", f"env[{name!r:.60}]")
    return variables


def program_on_path(name: PathLike, what: str, path: str | None = None) -> str:
    """The absolute path. Links stay, since a virtual environment's interpreter must be one."""
    found = shutil.which(os.path.expanduser(name), path=path)
    if found is None:
        raise BadInput(f"{what} {os.fspath(name)!r} was not found, or is not executable.")
    return os.path.abspath(found)


def folder(path: PathLike, what: str) -> str:
    absolute = os.path.abspath(os.path.expanduser(path))
    if not os.path.isdir(absolute):
        raise BadInput(f"{what} {absolute} is not a folder.")
    return absolute


def read_text(path: Path, what: str, check: Callable[[os.stat_result], None] | None = None) -> str:
    """A file that a person has saved, on any system. `check` gets the open file's status."""
    try:
        with path.open("rb") as file:
            if check:
                check(os.fstat(file.fileno()))
            data = file.read()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise BadInput(f"Cannot read {what} {path}: {error.strerror}.") from None
    except UnicodeError:
        raise BadInput(f"Cannot read {what} {path}: save it as UTF-8.") from None
    except ValueError:
        raise BadInput(f"{str(path)!r} cannot be the path of {what}.") from None


def signal_name(value: object) -> str:
    try:
        if isinstance(value, int):
            return signal.Signals(value).name
        return signal.Signals["SIG" + str(value).upper().removeprefix("SIG")].name
    except (KeyError, ValueError):
        raise BadInput(f"signal must be one such as 'SIGUSR1', not {value!r}.") from None


def pattern(text: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise BadInput(f"{text!r:.200} is not a regular expression: {error}.") from None


def _check_length(text: str, what: str) -> None:
    if (size := len(text.encode(errors="replace"))) >= _MOST_EXEC_BYTES:
        raise BadInput(
            f"{what} has {size:,} bytes, and Linux starts no program with one of 128 KiB or more. "
            "Put the text in a file."
        )


def _variable(name: str, value: object) -> str:
    """The value is never quoted, since it may be a secret."""
    with log_and_ignore(BadInput, UnicodeError):
        return os.fsdecode(os.fsencode(_text(value, name)))
    raise BadInput(
        f"env[{name!r}] can hold only text, numbers and paths, not this {type(value).__name__}."
    )


def _text(value: object, what: str) -> str:
    if isinstance(value, bytes | os.PathLike):
        value = os.fsdecode(value)
    if value is None or isinstance(value, list | tuple | dict | set) or "\0" in str(value):
        raise BadInput(f"{what} can hold only text, numbers and paths, not {value!r}.")
    return str(value)
