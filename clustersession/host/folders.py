"""Folders that only this user can enter."""

import itertools
import json
import os
import stat
from pathlib import Path

from clustersession.model.errors import ClusterError

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def make_folders(path: Path) -> None:
    """Whatever the umask, those that are new are ours alone, down from the first."""
    if not path.parent.exists():
        make_folders(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)


def open_privately(path: str | Path, flags: int) -> int:
    """An `opener`, for a file that only this user can read if it is new."""
    return os.open(path, flags, 0o600)


def private_folder(path: Path) -> Path:
    """Create a folder in our home, or check that the one that exists is ours."""
    try:
        make_folders(path)
        check_ours(path)
        if path.lstat().st_mode & 0o077:
            path.chmod(0o700)
        above = path.parent.stat()
        if above.st_uid == os.getuid() and above.st_mode & _OTHERS_WRITE:
            path.parent.chmod(above.st_mode | stat.S_ISVTX)  # or they could swap ours for theirs
    except OSError as error:
        raise ClusterError(f"Cannot create the folder {path}: {error.strerror}.") from None
    return path


def check_ours(path: Path) -> None:
    if os.path.lexists(path) and (path.is_symlink() or path.lstat().st_uid != os.getuid()):
        raise ClusterError(
            f"{path} is a link or belongs to another user, so it is not safe to use. "
            "Set CLUSTERSESSION_HOME to a folder of your own."
        )


def is_private(path: Path) -> bool:
    """Whether it is a folder in which nobody else can have put anything."""
    try:
        found = path.lstat()
    except OSError:
        return False
    is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
    return is_ours and not found.st_mode & _OTHERS_WRITE


def runtime_folder() -> Path:
    """Where sockets go: short, on this host, and still there after the last logout.

    A name that someone else has taken is passed over. `transport/bootstrap.py` does the same.
    """
    above = Path(os.environ.get("CLUSTERSESSION_TMP") or "/tmp").absolute()
    usual = above / f"clustersession-{os.getuid()}"
    try:
        found = usual if is_private(usual) else _spare_folder(usual)
        found.chmod(0o700)
    except OSError as error:
        raise ClusterError(
            f"Cannot make a private folder in {above}: {error.strerror}. "
            "Set CLUSTERSESSION_TMP to another."
        ) from None
    return found


def _spare_folder(usual: Path) -> Path:
    """One that is in use comes first, even if the usual name has since become free."""
    if earlier := min(filter(is_private, usual.parent.glob(f"{usual.name}-*")), default=None):
        return earlier
    make_folders(usual.parent)
    for number in itertools.count():
        path = usual.with_name(f"{usual.name}-{number}") if number else usual
        try:
            path.mkdir(0o700)
        except FileExistsError:
            if not is_private(path):
                continue
        if not is_private(path):
            path.rmdir()
            raise PermissionError(0, "its file system does not keep owners and modes")
        break
    return path


def agents_environment(agent_folder: str) -> dict[str, str]:
    """What the node's ranks start from, after `setup` and `env`."""
    environment: dict[str, str] = json.loads(Path(agent_folder, "environment.json").read_text())
    return environment
