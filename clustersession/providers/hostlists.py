"""Lists of hosts as people give them: a list, a hostlist such as `n[1-4]`, or a host file."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from clustersession.model.checks import PathLike, read_text
from clustersession.model.errors import BadInput

Hosts = PathLike | Iterable[str]
HOSTS_HELP = "A hostlist such as n[1-4], or a host file."

_MOST = 100_000
_LONGEST_NAME = 1000
_ITEM = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?")
_RANGES = re.compile(r"\[([^\]]*)\]")
_HOST = re.compile(r"\w[\w.@:/+%-]*")
_SETTING = re.compile(r"(?<![\w-])[\w-]+\s*=\s*[^\s,]*")  # such as `slots=8`
_LOGIN_SETTING = re.compile(r"\b(\w*(?:user|port|host))\s*=")
_HEADING = re.compile(r"\[\D\S*\]|(host|hostname|node)s?([\s,]+[a-z_]+)+", re.IGNORECASE)
_ADDRESS = re.compile(r"\d+(\.\d+){3}")
_MOST_SLOTS = 512


def read_hosts(hosts: Hosts) -> list[str]:
    if isinstance(hosts, os.PathLike) or (isinstance(hosts, str) and _is_path(hosts)):
        found = _from_file(Path(_expanded(hosts)))
    elif isinstance(hosts, str):
        found = expand(hosts)
    elif isinstance(hosts, Iterable) and not isinstance(hosts, bytes | dict):
        found = _bounded(host for each in hosts for host in expand(str(each)))
    else:
        raise BadInput(f"hosts must be a list, a hostlist or a host file's path, not {hosts!r}.")
    if not found:
        raise BadInput(f"There is no host in {hosts or 'the list'}.")
    return found


def expand(hostlist: str) -> list[str]:
    """`a,b[001,003],rack[0-1]_blade[0-1]`, with the zero padding kept."""
    if _ITEM.sub("", hostlist).replace(",", "").strip():
        raise BadInput(f"The brackets in the hostlist {hostlist!r} do not match.")
    return _bounded(host for item in _ITEM.findall(hostlist) for host in _hosts_in(item))


def _bounded(hosts: Iterable[str]) -> list[str]:
    found = list(itertools.islice(hosts, _MOST + 1))
    _check_count(len(found))
    return found


def _check_count(count: int) -> None:
    if count > _MOST:
        raise BadInput(f"A list cannot have more than {_MOST:,} hosts.")


def _hosts_in(item: str) -> Iterator[str]:
    parts: list[list[str]] = []
    count = 1
    for place, part in enumerate(_RANGES.split(item)):
        parts.append(_bounded(_numbers(part, item)) if place % 2 else [part])
        _check_count(count := count * len(parts[-1]))
    for host in map("".join, itertools.product(*parts)):
        if len(host) > _LONGEST_NAME or not _HOST.fullmatch(host):
            raise BadInput(f"{host[:_LONGEST_NAME]!r} cannot be the name of a host.")
        yield host


def _numbers(ranges: str, item: str) -> Iterator[str]:
    for each in ranges.split(","):
        found = _RANGE.fullmatch(each)
        first, last = (found[1], found[2] or found[1]) if found else ("1", "0")
        if int(last) < int(first):
            raise BadInput(f"[{each}] in {item!r} is not a range of numbers such as [1-4].")
        _check_count(int(last) - int(first) + 1)
        yield from (str(n).zfill(len(first)) for n in range(int(first), int(last) + 1))


def _expanded(path: PathLike) -> str:
    try:
        return os.path.expanduser(path)
    except ValueError:
        raise BadInput(f"{os.fspath(path)!r} cannot be the path of a host file.") from None


def _is_path(text: str) -> bool:
    like_one = text.startswith(("/", "./", "../", "~")) or text.endswith(
        (".txt", "hostfile", "hosts")
    )
    return like_one or os.path.isfile(text)


def _from_file(path: Path) -> list[str]:
    """A host that is listed once for each slot, as PBS does, counts once."""
    hosts = []
    for number, line in enumerate(read_text(path, "the host file").splitlines(), start=1):
        try:
            hosts += _from_line(line.partition("#")[0].strip())
            _check_count(len(hosts))
        except BadInput as error:
            raise BadInput(f"{path}, line {number}: {error}") from None
    return list(dict.fromkeys(hosts))


def _from_line(line: str) -> list[str]:
    if _HEADING.fullmatch(line):
        return []
    if login := _LOGIN_SETTING.search(line):
        raise BadInput(f"{login[1]} would be ignored; put it in your SSH config.")
    names = expand(_SETTING.sub("", line))
    has_columns = any(name.isdigit() or name == "slots" for name in names[1:2])
    has_aliases = names and _ADDRESS.fullmatch(names[0]) and not all(map(_ADDRESS.fullmatch, names))
    return [_without_slots(name) for name in (names[:1] if has_columns or has_aliases else names)]


def _without_slots(name: str) -> str:
    """MPICH writes `host:4`, which could also be a port."""
    host, _, number = name.rpartition(":")
    is_slots = number.isdecimal() and int(number) <= _MOST_SLOTS and number != "22"
    return host if is_slots and host and ":" not in host else name
