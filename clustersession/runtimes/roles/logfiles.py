"""The files that a program logs to by itself, as glog does."""

import glob
import os
import re
import socket
from collections.abc import Collection, Sequence
from typing import NamedTuple

from clustersession.agent.tails import Tail
from clustersession.model.debug import log_and_ignore

_GLOG_NAME = re.compile(r"\.log\.[A-Z]+\.\d{8}-\d{6}\.(\d+)$")
_ENDING_BYTES = 256


class _Earlier(NamedTuple):
    changed: int
    size: int
    ending: bytes


class FollowedLogs:
    """Make it before the process starts, so that what earlier ones wrote is left out."""

    def __init__(self, folder: str, patterns: Sequence[str]) -> None:
        root = glob.escape(folder)
        self._patterns = [os.path.join(root, os.path.expanduser(each)) for each in patterns]
        self._tails: dict[str, Tail] = {}
        self._earlier: dict[str, _Earlier] = {}
        for path in self._find(pids=()):
            with log_and_ignore(OSError):
                found = os.stat(path)
                ending = _before(path, found.st_size)
                self._earlier[path] = _Earlier(found.st_mtime_ns, found.st_size, ending)

    def read(self, pids: Collection[int], last: bool = False) -> bytes:
        for path in self._find(pids):
            with log_and_ignore(OSError):
                if path not in self._tails and (start := self._start_of(path)) is not None:
                    self._tails[path] = Tail(path, start)
        return b"".join(tail.read(last) for tail in self._tails.values())

    def _start_of(self, path: str) -> int | None:
        """Where the file's new lines begin. It may have been added to, or written over."""
        earlier, found = self._earlier.get(path), os.stat(path)
        if earlier is None:
            return 0
        if (found.st_mtime_ns, found.st_size) == earlier[:2]:
            return None
        added_to = found.st_size > earlier.size and _before(path, earlier.size) == earlier.ending
        return earlier.size if added_to else 0

    def _find(self, pids: Collection[int]) -> list[str]:
        """Resolved, since glog keeps a link to its newest file."""
        listed = (p for each in self._patterns for p in glob.glob(each) if _may_be_ours(p, pids))
        resolved = {os.path.realpath(path) for path in listed}
        return sorted(p for p in resolved if _may_be_ours(p, pids) and os.path.isfile(p))


def _before(path: str, offset: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(max(0, offset - _ENDING_BYTES))
        return file.read(min(offset, _ENDING_BYTES))


def _may_be_ours(path: str, pids: Collection[int]) -> bool:
    """glog's names say whose a file is, so many processes can share one folder and one pattern."""
    name = os.path.basename(path)
    found = _GLOG_NAME.search(name)
    return not found or (int(found[1]) in pids and f".{socket.gethostname()}." in name)
