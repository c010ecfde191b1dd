"""How a rank stood for memory and disk: before it failed, or as it heads for a limit."""

from dataclasses import dataclass

from clustersession.model.words import length_in_words

_NEAR = 0.5  # of the limit; far below it, what was last seen explains nothing


@dataclass(frozen=True)
class Memory:
    """Under the nearest limit: that of a cgroup, or the host's."""

    used: int
    limit: int
    rising_seconds: float = 0.0

    @property
    def is_telling(self) -> bool:
        return self.used >= _NEAR * self.limit

    def __str__(self) -> str:
        unit, name = (1 << 30, "GiB") if self.limit >= 1 << 30 else (1 << 20, "MiB")
        seconds = self.rising_seconds
        rising = f", rising for {length_in_words(seconds)}" if seconds >= 3 else ""
        return f"{round(self.used / unit, 1):g} of {round(self.limit / unit, 1):g} {name}{rising}"


@dataclass(frozen=True)
class Vitals:
    cpu_percent: float | None = None
    rss_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    memory: Memory | None = None
    oom_killed: bool = False  # the kernel has just killed a process of this host for memory
    disk_free: int | None = None  # in the job's folder
    shm_free: int | None = None  # the least in its last seconds
    stderr_is_stale: bool = False  # its last lines on stderr came long before its end
    crash: str = ""  # its Python stack at a fatal signal
    file_free: int | None = None  # beside the file that its exception is about
    cut_file: str = ""  # a file that it has mapped, and that is now shorter than the mapping
