"""GPUs, through NVML. A figure that NVML cannot give is None."""

import ctypes
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Gpu:
    entry: str  # its name in CUDA_VISIBLE_DEVICES
    uuid: str


@dataclass(frozen=True)
class GpuReading:
    percent: float | None
    memory_bytes: int | None
    memory_by_pid: dict[int, int]


def visible_gpus(env: Mapping[str, str] = os.environ) -> list[Gpu]:
    """The GPUs that CUDA would show a process with this environment, in its order."""
    listed = env.get("CUDA_VISIBLE_DEVICES")
    nvml = None if listed == "" else _nvml()
    if nvml is None:
        return []
    count = _ask(nvml.nvmlDeviceGetCount) or 0
    handles = [_ask(nvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
    uuids = [_ask(nvml.nvmlDeviceGetUUID, handle) if handle else None for handle in handles]
    if listed is None:
        return [Gpu(uuid, uuid) for uuid in uuids if uuid]
    gpus = []
    for entry in map(str.strip, listed.split(",")):
        uuid = _resolve(entry, uuids)
        if uuid is None:  # CUDA also stops at the first entry that names nothing
            break
        gpus.append(Gpu(entry, uuid))
    return gpus


def read_gpu(gpu: Gpu) -> GpuReading:
    nvml = _nvml()
    handle = _ask(nvml.nvmlDeviceGetHandleByUUID, gpu.uuid)
    if handle is None:
        return GpuReading(None, None, {})
    rates = _ask(nvml.nvmlDeviceGetUtilizationRates, handle)
    memory = _ask(nvml.nvmlDeviceGetMemoryInfo, handle)
    users = _ask(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    return GpuReading(
        percent=None if rates is None else float(rates.gpu),
        memory_bytes=None if memory is None else memory.used,
        memory_by_pid={p.pid: p.usedGpuMemory for p in users if p.usedGpuMemory is not None},
    )


def _resolve(entry: str, uuids: list[str | None]) -> str | None:
    if entry.isdigit():
        return uuids[int(entry)] if int(entry) < len(uuids) else None
    if entry.startswith("MIG-"):
        return entry
    matches = [uuid for uuid in uuids if uuid and entry and uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None


@functools.cache
def _nvml() -> Any:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # without a driver, spare the binding's memory
        import pynvml
    except (OSError, ImportError):
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _ask(query: Callable[..., Any], *args: object) -> Any:
    try:
        return query(*args)
    except _nvml().NVMLError:
        return None
