"""Folders that only this user can enter."""

import json
import os
import stat
from pathlib import Path

from clustersession.model.errors import ClusterError


def private_folder(path: Path) -> Path:
    """Create the folder, or check that the one that exists is ours alone."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = path.lstat()
    except OSError as error:
        raise ClusterError(f"Cannot create the folder {path}: {error.strerror}.") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        raise ClusterError(
            f"{path} is a link or belongs to another user, so it is not safe to use."
        )
    if found.st_mode & 0o077:
        path.chmod(0o700)
    return path


def runtime_folder() -> Path:
    """Where sockets go: short, on this host, and still there after the last logout."""
    base = os.environ.get("CLUSTERSESSION_TMP", "/tmp")
    return private_folder(Path(base, f"clustersession-{os.getuid()}"))


def agents_environment(agent_folder: str) -> dict[str, str]:
    """What the node's ranks start from, after `setup` and `env`."""
    environment: dict[str, str] = json.loads(Path(agent_folder, "environment.json").read_text())
    return environment
