"""Keeps what will explain a worker's death, and sees its memory head for a limit."""

import os
import shutil
import time
from collections import deque
from pathlib import Path

from clustersession.host import memory
from clustersession.model.debug import log_and_ignore
from clustersession.model.metrics import Load
from clustersession.model.status import WorkerStatus
from clustersession.model.vitals import Memory, Vitals

_GROWTH = 1.005  # less is not worth a look at the cgroups
_PAUSE_SECONDS = 120.0  # without growth, a rise has ended
_LEAP_BYTES = 48 << 20
_STALE_SECONDS = 30.0
_HIGH, _FULL = 0.75, 0.95
# It runs out within the first time, at the pace that it has kept for the second.
_FORECASTS = ((900.0, 10.0), (30.0, 2.0))


class VitalsMonitor:
    def __init__(self) -> None:
        self._load = Load()
        self._memory: Memory | None = None
        self._kills = deque([memory.kills()], maxlen=3)  # a few seconds' worth
        self._shm_free: deque[int | None] = deque(maxlen=3)  # a dead loader gives its share back
        self._groups: list[memory.Cgroup] = []
        self._group_kills = self._most = 0
        self._peak, self._grew_at = 0, 0.0
        self._rise = (0.0, 0)  # since when, and from how much

    def saw(self, pid: int, load: Load) -> Memory | None:
        """Returns the figures where they are alarming."""
        self._load, now, rss = load, time.monotonic(), load.rss_bytes or 0
        self._kills.append(memory.kills())
        self._shm_free.append(_free(f"/proc/{pid}/root/dev/shm"))
        self._peak = min(self._peak, int(1.1 * rss))
        if rss <= _GROWTH * self._peak:
            return None
        if (groups := memory.groups_of(pid)) != self._groups:
            self._groups, self._group_kills = groups, memory.kills_in(groups)
        room, self._most = memory.room(groups), max(self._most, rss)
        if not self._peak or now - self._grew_at > _PAUSE_SECONDS:
            self._rise = (now, rss)
        self._peak, self._grew_at, seconds = rss, now, now - self._rise[0]
        self._memory = Memory(room.used, room.limit, seconds)
        runs_out = any(
            seconds >= steady and (rss - self._rise[1]) * soon > (room.limit - room.used) * seconds
            for soon, steady in _FORECASTS
        )
        is_heading = room.used >= _HIGH * room.limit and runs_out
        return self._memory if is_heading or room.used >= _FULL * room.limit else None

    def vitals(
        self, status: WorkerStatus, folder: str, peak_rss: int, stderr_at: float, crash: str
    ) -> Vitals:
        # While the process is there, look at the file systems as it sees them.
        root = f"/proc/{status.pid}/root" if os.path.exists(f"/proc/{status.pid}/root") else ""
        ending = status.facts.ending if status.facts else None
        file = next((e.subject for e in ending.chain if "/" in e.subject), "") if ending else ""
        shm_free = (*self._shm_free, _free(f"{root}/dev/shm"))
        load, killed = self._load, self._is_oom_victim(peak_rss)
        return Vitals(
            load.cpu_percent,
            load.rss_bytes,
            load.gpu_memory_bytes,
            self._memory,
            killed,
            _free(folder),
            min((free for free in shm_free if free is not None), default=None),
            time.monotonic() - stderr_at > _STALE_SECONDS,
            crash,
            _free(root + os.path.dirname(file)) if os.path.isfile(root + file) else None,
            _cut_file(status.pid) if root else "",  # a worker's bus error can show as any exception
        )

    def _is_oom_victim(self, peak_rss: int) -> bool:
        """The host's count alone could be of somebody else's process."""
        is_ours = memory.kills_in(self._groups) > self._group_kills
        leapt = peak_rss > self._most + _LEAP_BYTES  # too fast for us to see its cgroup
        was_full = self._memory is not None and self._memory.used >= _HIGH * self._memory.limit
        return memory.kills() > self._kills[0] and (is_ours or leapt or was_full)


def _cut_file(pid: int | None) -> str:
    """To read a mapping past the end of its file is a bus error."""
    with log_and_ignore(OSError):
        for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
            addresses, _, offset, _, _, *path = line.split(maxsplit=5)
            start, end = (int(address, 16) for address in addresses.split("-"))
            if path and ".so" not in path[0] and os.path.isfile(path[0]):
                last_page = int(offset, 16) + end - start - os.sysconf("SC_PAGE_SIZE")
                if os.path.getsize(path[0]) <= last_page:
                    return path[0]
    return ""


def _free(folder: str) -> int | None:
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return None
