"""GPUs, through NVML. A figure that NVML cannot give is None."""

import ctypes
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from clustersession.model.debug import log_and_ignore

# It runs in a process of its own, since one that has initialised CUDA cannot fork ranks.
_PRINT_CUDA_ORDER = """
import ctypes, uuid
cuda, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for ordinal in range(count.value):
    raw = ctypes.create_string_buffer(16)
    assert cuda.cuDeviceGet(ctypes.byref(device), ordinal) == cuda.cuDeviceGetUuid(raw, device) == 0
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""
_CUDA_SECONDS = 30.0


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
    devices = _in_cuda_order(handles, env)
    uuids = [_uuid(_first_mig_instance(each) or each) for each in devices]
    if listed is None:
        return [Gpu(uuid, uuid) for uuid in uuids if uuid]
    gpus, parents = [], [_uuid(each) for each in devices]
    for entry in map(str.strip, listed.split(",")):
        uuid = _resolve(entry, uuids) or _resolve(entry, parents)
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


def _in_cuda_order(handles: list[Any], env: Mapping[str, str]) -> list[Any]:
    """NVML lists GPUs by PCI bus. CUDA puts the fastest first, which matters if they differ."""
    nvml = _nvml()
    models = {_ask(nvml.nvmlDeviceGetName, handle) for handle in handles if handle}
    if len(models) < 2 or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return handles
    unrestricted = {name: value for name, value in env.items() if name != "CUDA_VISIBLE_DEVICES"}
    with log_and_ignore(OSError, subprocess.SubprocessError):
        order = subprocess.run(
            [sys.executable, "-I", "-c", _PRINT_CUDA_ORDER],
            env=unrestricted,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_CUDA_SECONDS,
            check=True,
        ).stdout.split()
        by_uuid = {_uuid(handle): handle for handle in handles if handle}
        if order and by_uuid.keys() >= set(order):
            return [by_uuid[uuid] for uuid in order]
    return handles


def _first_mig_instance(handle: Any) -> Any:
    """Of a partitioned GPU, CUDA uses the first instance, unless it is given another by name."""
    nvml = _nvml()
    count = _ask(nvml.nvmlDeviceGetMaxMigDeviceCount, handle) if handle else None
    for index in range(count or 0):
        if instance := _ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index):
            return instance
    return None


def _uuid(handle: Any) -> str | None:
    return _ask(_nvml().nvmlDeviceGetUUID, handle) if handle else None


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
