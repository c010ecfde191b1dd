"""Measures each worker's whole process tree, and its GPU."""

import threading
import time
from collections.abc import Sequence

from clustersession.host.gpus import Gpu, GpuReading, read_gpu
from clustersession.host.processes import Process
from clustersession.model.metrics import Load

_STALE_SECONDS = 5.0


class GpuWatcher:
    """Asks NVML from a thread of its own, since a call to it can hang."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._gpus = gpus
        self._readings: dict[int, tuple[float, GpuReading]] = {}
        self._wanted = threading.Event()
        if gpus:
            threading.Thread(target=self._watch, daemon=True).start()

    def refresh(self) -> None:
        self._wanted.set()

    def reading(self, index: int) -> GpuReading | None:
        taken, reading = self._readings.get(index, (0.0, None))
        return reading if time.monotonic() - taken < _STALE_SECONDS else None

    def reading_for(self, pids: set[int]) -> GpuReading | None:
        """The reading of the GPU that these processes use, if they chose it themselves."""
        readings = filter(None, map(self.reading, range(len(self._gpus))))
        return next((each for each in readings if pids & each.memory_by_pid.keys()), None)

    def _watch(self) -> None:
        while self._wanted.wait():
            self._wanted.clear()
            for index, gpu in enumerate(self._gpus):
                reading = read_gpu(gpu)
                self._readings[index] = (time.monotonic(), reading)


class Meter:
    def __init__(self) -> None:
        self._time, self._cpu_seconds = time.monotonic(), 0.0

    def measure(self, tree: Sequence[Process], gpu: GpuReading | None) -> Load:
        now, cpu_seconds = time.monotonic(), sum(process.cpu_seconds for process in tree)
        # The sum falls when a process ends that nobody in the tree waits for.
        cpu_percent = round(100 * max(0.0, cpu_seconds - self._cpu_seconds) / (now - self._time), 1)
        self._time, self._cpu_seconds = now, cpu_seconds
        rss_bytes = sum(process.rss_bytes for process in tree)
        if gpu is None:
            return Load(cpu_percent, rss_bytes)
        own = [gpu.memory_by_pid[p.pid] for p in tree if p.pid in gpu.memory_by_pid]
        if own:
            return Load(cpu_percent, rss_bytes, gpu.percent, sum(own), "rank")
        if gpu.memory_bytes is None:
            return Load(cpu_percent, rss_bytes, gpu.percent)
        # In a container NVML gives the host's pids, which match none of ours.
        return Load(cpu_percent, rss_bytes, gpu.percent, gpu.memory_bytes, "device")
