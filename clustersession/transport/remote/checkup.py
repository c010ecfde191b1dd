"""Describes this host and this interpreter, for `doctor`."""

import getpass
import os
import platform
import re
import resource
import sys
import time
from importlib import metadata
from pathlib import Path

from clustersession.host.folders import agents_environment
from clustersession.model.checkup import NodeEnvironment
from clustersession.model.debug import log_and_ignore

_PACKAGES = ("torch", "numpy", "ray", "transformers", "accelerate", "lightning")
_HARMFUL = {"KillUserProcesses": "no", "RemoveIPC": "yes"}  # and what they are when not set


def examine(agent_folder: str, agent: int) -> NodeEnvironment:
    packages, env = {}, agents_environment(agent_folder)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    for name in _PACKAGES:
        with log_and_ignore(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    shared = os.statvfs("/dev/shm") if os.path.isdir("/dev/shm") else None
    return NodeEnvironment(
        interpreter=sys.executable,
        python=platform.python_version(),
        packages=packages,
        shared_memory=shared.f_frsize * shared.f_blocks if shared else 0,
        open_files=_limit(agent, resource.RLIMIT_NOFILE),
        locked_memory=_limit(agent, resource.RLIMIT_MEMLOCK),
        logout=logout_hazards(Path("/")) if "XDG_SESSION_ID" in os.environ else (),
        has_rdma=any(Path("/sys/class/infiniband").glob("*")),
        clock=time.time(),
    )


def logout_hazards(root: Path) -> tuple[str, ...]:
    """What logind does to a user's processes and shared memory after their last login ends."""
    if (root / "var/lib/systemd/linger" / getpass.getuser()).exists():
        return ()
    settings, etc = dict(_HARMFUL), root / "etc/systemd"
    for file in (etc / "logind.conf", *sorted(etc.glob("logind.conf.d/*.conf"))):
        with log_and_ignore(OSError):
            settings.update(re.findall(r"^\s*(\w+)\s*=\s*(\w+)", file.read_text(), re.MULTILINE))
    return tuple(name for name in _HARMFUL if settings[name].lower() in ("yes", "true", "on", "1"))


def _limit(agent: int, kind: int) -> int | None:
    soft, _ = resource.getrlimit(kind)
    with log_and_ignore(OSError):  # The agent may be in another pid namespace.
        soft, _ = resource.prlimit(agent, kind)
    return None if soft == resource.RLIM_INFINITY else soft
