"""Which GPU is which, against stand-ins for NVML and CUDA."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

READ = """
import json
from clustersession.host.gpus import read_gpu, visible_gpus
readings = [(gpu.uuid[:5], read_gpu(gpu)) for gpu in visible_gpus()]
print(json.dumps([(uuid, it.percent, it.memory_bytes >> 30) for uuid, it in readings]))
"""
GPU_0, GPU_2, GPU_3 = ["GPU-0", 10, 1], ["GPU-2", 30, 3], ["GPU-3", None, 4]
MIG = ["MIG-4", None, 5]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, [GPU_2, GPU_0, MIG, GPU_3]),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, [GPU_2, GPU_0]),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [GPU_0, MIG]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-0,MIG-4"}, [GPU_0, MIG]),
    ],
)
def test_figures_follow_cudas_order_and_mig_instances(tmp_path, env, expected):
    source = Path(__file__).parents[1] / "programs/fake_nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", source], check=True)
    (tmp_path / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    (tmp_path / "mixed").touch()
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
    env = {**inherited, **env, "LD_LIBRARY_PATH": str(tmp_path), "FAKE_NVML": str(tmp_path)}
    assert json.loads(subprocess.check_output([sys.executable, "-c", READ], env=env)) == expected
