"""The files that a program logs to by itself, as glog does."""

import contextlib
import glob
import os
import re
import socket
from collections.abc import Collection, Sequence

from clustersession.agent.tails import Tail

_GLOG_NAME = re.compile(r"\.log\.[A-Z]+\.\d{8}-\d{6}\.(\d+)$")


class LogFiles:
    """Made before the process starts, so that what earlier ones wrote is left out."""

    def __init__(self, folder: str, patterns: Sequence[str]) -> None:
        root = glob.escape(folder)
        self._patterns = [os.path.join(root, os.path.expanduser(each)) for each in patterns]
        self._tails: dict[str, Tail] = {}
        self._earlier: dict[str, int] = {}
        for path in self._find():
            with contextlib.suppress(OSError):
                self._earlier[path] = os.path.getsize(path)

    def read(self, pids: Collection[int], last: bool = False) -> bytes:
        for path in self._find():
            if path not in self._tails and not _is_anothers(path, pids) and os.path.isfile(path):
                self._tails[path] = Tail(path, self._earlier.get(path, 0))
        return b"".join(tail.read(last) for tail in self._tails.values())

    def _find(self) -> list[str]:
        """Resolved, since glog keeps a link to its newest file."""
        return sorted({os.path.realpath(p) for each in self._patterns for p in glob.glob(each)})


def _is_anothers(path: str, pids: Collection[int]) -> bool:
    """glog's names say whose a file is, so many processes can share one folder and one pattern."""
    name = os.path.basename(path)
    found = _GLOG_NAME.search(name)
    return bool(found and not (int(found[1]) in pids and f".{socket.gethostname()}." in name))
