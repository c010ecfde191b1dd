"""Processes, identified by pid and start time, since a pid alone can be reused."""

import ctypes
import os
from collections.abc import Iterable
from typing import NamedTuple

from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError

FROZEN_SECONDS = 0.5  # profilers and CPU limiters stop a process for less than this
_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_PR_SET_CHILD_SUBREAPER = 36


class Process(NamedTuple):
    pid: int
    started: float
    parent: int
    session: int
    zombie: bool
    stopped: bool
    cpu_seconds: float  # its reaped children's included
    rss_bytes: int


def require_linux() -> None:
    if (system := os.uname().sysname) != "Linux":
        raise ClusterError(
            f"clustersession needs Linux, and this is {system}. Run it on the cluster's "
            "login host, or in a Linux container or virtual machine."
        )


def look(pid: int) -> Process | None:
    fields = proc_file(pid, "stat").rpartition(b")")[2].split()
    if not fields:
        return None
    return Process(
        pid=pid,
        started=int(fields[19]),
        parent=int(fields[1]),
        session=int(fields[3]),
        # A leader shows as a zombie while its other threads still hold memory and files.
        zombie=fields[0] in b"ZX" and int(fields[17]) <= 1,
        stopped=fields[0] == b"T",
        cpu_seconds=sum(map(int, fields[11:15])) / _TICKS,
        rss_bytes=int(fields[21]) * _PAGE,
    )


def all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def is_running(pid: int, started: float) -> bool:
    found = look(pid)
    return found is not None and found.started == started and not found.zombie


def send_signal(process: Process, number: int) -> None:
    found = look(process.pid)
    if found and found.started == process.started:
        with log_and_ignore(ProcessLookupError, PermissionError):
            os.kill(process.pid, number)


def descendants(roots: Iterable[int], among: Iterable[Process]) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in among:
        children.setdefault(process.parent, []).append(process)
    found, parents = [], list(roots)
    while parents:
        for child in children.pop(parents.pop(), []):
            found.append(child)
            parents.append(child.pid)
    return found


def proc_file(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent exits, so that none can slip away."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def keep_buffers_on_the_heap() -> None:
    """glibc maps a large buffer anew each time, until it has seen a larger one freed. For asyncio's
    reads that is three system calls and a page fault each.
    """
    bytes(2 << 20)
