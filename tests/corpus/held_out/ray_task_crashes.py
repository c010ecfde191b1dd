"""A task crashes in native code, and Ray says only that its worker died.

link: https://github.com/ray-project/ray/issues/6103
kind: segfault
runtime: ray
needs: soak
missed: the signal of a worker of Ray is not recorded
"""

import ctypes

import ray


@ray.remote(max_retries=0)
def decode():
    return ctypes.string_at(0)


ray.get(decode.remote())
