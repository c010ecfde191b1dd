"""What a machine's other users can see of a session."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest

STRANGER = 54321  # a uid without an account
needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can act as a second user")
# It changes its uid only once it runs, since a stranger may be unable to read this Python.
_TRY_ALL = f"""
import contextlib, os, socket, stat, sys
modes = {{}}
for path in sys.argv[1:]:
    with contextlib.suppress(FileNotFoundError):  # drafts come and go
        modes[path] = os.lstat(path).st_mode
os.setgroups([]); os.setgid({STRANGER}); os.setuid({STRANGER})
for path, mode in modes.items():
    try:
        if stat.S_ISSOCK(mode):
            socket.socket(socket.AF_UNIX).connect(os.fsencode(path))
        elif stat.S_ISDIR(mode):
            os.rename(path, path + "-moved")
        else:
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        print(path)
    except PermissionError:
        pass
"""


def open_to_a_stranger(paths):
    """Those that a second user can read, connect to, or move aside."""
    argv = [sys.executable, "-S", "-c", _TRY_ALL, *map(str, paths)]
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


def commands_with(secret):
    found = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    return [words for words in found if secret in " ".join(words)]


def listeners(processes):
    """Each TCP or UDP port that they have open to callers, as a pid and an address."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in process.net_connections("inet"):
                if each.status in (psutil.CONN_LISTEN, psutil.CONN_NONE):
                    found.append((process.pid, each.laddr.ip.removeprefix("::ffff:")))
    return sorted(found)
