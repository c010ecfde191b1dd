"""Keeps tests and benchmarks to themselves: no route out, their own folders, no survivors."""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import sys
import time

import psutil

_CLONE_NEWNET, _CLONE_NEWNS = 0x40000000, 0x20000
_SIOCSIFFLAGS = 0x8914
_UP_LOOPBACK_RUNNING = 0x49


def leave_the_network():
    """Move to a namespace that has only loopback, where we have the right to make one."""
    if sys.platform != "linux" or ctypes.CDLL(None).unshare(_CLONE_NEWNET) != 0:
        return False
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP_LOOPBACK_RUNNING))
    return True


def use_own_shared_memory():
    """Tests check that nothing is left in /dev/shm, and other test processes run beside them."""
    if sys.platform == "linux" and ctypes.CDLL(None).unshare(_CLONE_NEWNS) == 0:
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "--no-mtab", "--types", "tmpfs", "tmpfs", "/dev/shm"], check=True)


def processes_with(variable, value):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(variable) == str(value):
                found.append(process)
    return found


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def until(condition, seconds=90):
    """The condition's first true value. The deadline only turns a hang into a failure."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "the condition never came true"
        time.sleep(min(0.02 + waited / 20, 0.15))  # asking takes CPU from what is awaited
    return value
