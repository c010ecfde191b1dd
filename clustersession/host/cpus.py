"""The CPUs that this process may really use, which `os.cpu_count()` does not say."""

import math
import os
import socket
import zlib
from pathlib import Path


def usable_cpus() -> int:
    return max(1, min([len(_affinity()), *cgroup_limits(Path("/"))]))


def cpu_pool() -> str:
    """A name that is equal for processes that compete for the same CPUs."""
    return f"{socket.gethostname()}/{zlib.crc32(repr(_affinity()).encode()):08x}"


def cgroup_limits(root: Path) -> list[int]:
    """The CPU quota of our cgroup and of each one above it, in version 1 or 2."""
    limits = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = " ".join(_read(folder / name) for name in files).split()
            if len(words) == 2 and words[0].isdigit():
                limits.append(math.ceil(int(words[0]) / int(words[1])))
    return limits


def _affinity() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
