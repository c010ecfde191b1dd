"""Keeps what will explain a worker's death, and sees its memory head for a limit."""

import shutil
import time
from collections import deque

from clustersession.host import memory
from clustersession.model.metrics import Load
from clustersession.model.vitals import Memory, Vitals

_GROWTH = 1.005  # less is not worth a look at the cgroups
_PAUSE_SECONDS = 120.0  # without growth, a rise has ended
_LEAP_BYTES = 48 << 20
_STALE_SECONDS = 30.0
_HIGH, _FULL = 0.75, 0.95
_SOON_SECONDS, _STEADY_SECONDS = 900.0, 10.0


class VitalsMonitor:
    def __init__(self) -> None:
        self._load = Load()
        self._memory: Memory | None = None
        self._kills = deque([memory.kills()], maxlen=3)  # a few seconds' worth
        self._groups: list[memory.Cgroup] = []
        self._group_kills = self._most = 0
        self._peak, self._grew_at = 0, 0.0
        self._rise = (0.0, 0)  # since when, and from how much

    def saw(self, pid: int, load: Load) -> Memory | None:
        """Returns the figures where they are alarming."""
        self._load, now, rss = load, time.monotonic(), load.rss_bytes or 0
        self._kills.append(memory.kills())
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
        runs_out = (rss - self._rise[1]) * _SOON_SECONDS > (room.limit - room.used) * seconds
        is_heading = seconds >= _STEADY_SECONDS and room.used >= _HIGH * room.limit and runs_out
        return self._memory if is_heading or room.used >= _FULL * room.limit else None

    def vitals(self, folder: str, peak_rss: int, stderr_at: float, crash: str) -> Vitals:
        load, killed = self._load, self._is_oom_victim(peak_rss)
        return Vitals(
            load.cpu_percent,
            load.rss_bytes,
            load.gpu_memory_bytes,
            self._memory,
            killed,
            _free(folder),
            _free("/dev/shm"),
            time.monotonic() - stderr_at > _STALE_SECONDS,
            crash,
        )

    def _is_oom_victim(self, peak_rss: int) -> bool:
        """The host's count alone could be of somebody else's process."""
        is_ours = memory.kills_in(self._groups) > self._group_kills
        leapt = peak_rss > self._most + _LEAP_BYTES  # too fast for us to see its cgroup
        was_full = self._memory is not None and self._memory.used >= _HIGH * self._memory.limit
        return memory.kills() > self._kills[0] and (is_ours or leapt or was_full)


def _free(folder: str) -> int | None:
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return None
