"""The memory that a process may really use, and whether the kernel has killed for lack of it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control")
_VERSION_2 = ("memory.max", "memory.current", "memory.events")


class Room(NamedTuple):
    used: int  # without the caches that the kernel can drop
    limit: int


class Cgroup(NamedTuple):
    """A cgroup, by its files."""

    limit: Path
    usage: Path
    events: Path


def limit() -> int:
    return room(groups_of(os.getpid())).limit


def groups_of(pid: int, root: Path = Path("/")) -> list[Cgroup]:
    """The process's own cgroup, and then each one above it."""
    groups = []
    for line in _read(root / f"proc/{pid}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own = Path(path.lstrip("/"))
            base = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            names = _VERSION_1 if controllers else _VERSION_2
            groups += [Cgroup(*(base / up / name for name in names)) for up in (own, *own.parents)]
    return [group for group in groups if group.limit.exists()]


def room(groups: list[Cgroup]) -> Room:
    """Under whichever limit is the nearest to being reached, the host's own among them."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = _number(_read(Path("/proc/meminfo")), "MemAvailable:")
    rooms = [Room(total - 1024 * available if available else 0, total)]
    for group in groups:
        most, used = _read(group.limit).strip(), _read(group.usage).strip()
        if most.isdigit() and used.isdigit() and int(most) < total:
            kinds = _read(group.limit.with_name("memory.stat"))
            prefix = "total_" if "total_active_file" in kinds else ""
            caches = sum(_number(kinds, f"{prefix}{age}_file") for age in ("active", "inactive"))
            rooms.append(Room(max(0, int(used) - caches), int(most)))
    return min(rooms, key=lambda each: each.limit - each.used)


def kills() -> int:
    """How many processes this host has killed for memory, in any cgroup, since it booted."""
    return _number(_read(Path("/proc/vmstat")), "oom_kill")


def kills_in(groups: list[Cgroup]) -> int:
    """The number of processes that the kernel has killed in the first of these cgroups."""
    return _number(_read(groups[0].events), "oom_kill") if groups else 0


def _number(text: str, name: str) -> int:
    found = re.search(rf"^{name}\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
