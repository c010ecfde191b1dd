"""Finds and removes what ended sessions have left on this machine."""

import os
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from clustersession.history.sessions import SessionFolder, home
from clustersession.host.folders import runtime_folder
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError

_GOING = "pruned-"


@dataclass(frozen=True)
class Leftover:
    kind: Literal["session", "bundle", "remains"]
    name: str
    path: str
    time: float  # when it ended, or was made
    bytes: int


def leftovers(before: float, names: tuple[str, ...] = ()) -> list[Leftover]:
    """What could be removed. With `names`, only sessions of those names."""
    found = []
    for path in sorted((home() / "sessions").glob("*/*")):
        name = path.parent.name
        if (names and name not in names) or path.is_symlink():
            continue
        with log_and_ignore(FileNotFoundError):
            if path.name.startswith(_GOING):  # a removal was interrupted
                found.append(_leftover("remains", name, path, path))
            elif path.name.isdigit() and _is_over(SessionFolder(path)):
                found.append(_leftover("session", name, path, path / "final.json"))
    bundles = [] if names else _unused_bundles()
    found += (_leftover("bundle", path.name, path, path) for path in bundles)
    return [each for each in found if each.time < before or each.kind == "remains"]


def remove(leftover: Leftover) -> bool:
    """False if it has come into use. It moves first, so that nobody meets half of it."""
    path = Path(leftover.path)
    if leftover.kind == "bundle" and path not in _unused_bundles():
        return False
    # Its number may have been pruned, and given to a new session, while the user was asked.
    if leftover.kind == "session" and not _is_over(SessionFolder(path)):
        return False
    prefix = "bundle-" if leftover.kind == "bundle" else _GOING
    try:
        shutil.rmtree(path.rename(path.with_name(prefix + secrets.token_hex(4))))
    except FileNotFoundError:
        return False
    except OSError as error:
        raise ClusterError(f"Cannot remove {path}: {error.strerror}.") from None
    if leftover.kind != "bundle":
        with log_and_ignore(OSError):
            path.parent.rmdir()
    return True


def _is_over(folder: SessionFolder) -> bool:
    """A session whose controller has died is not over, since its nodes may be at work."""
    if not folder.has_ended:
        return False
    with log_and_ignore(ClusterError):
        return not ((owner := folder.owner()) and owner.is_alive)
    return True


def _unused_bundles() -> list[Path]:
    """No bundle is unused while any controller or node has its socket or folder beside them."""
    paths = sorted(runtime_folder().iterdir())
    return paths if all(path.name.startswith("bundle-") for path in paths) else []


def _leftover(
    kind: Literal["session", "bundle", "remains"], name: str, path: Path, dated: Path
) -> Leftover:
    files = (Path(folder, file) for folder, _, names in os.walk(path) for file in names)
    size = sum(file.lstat().st_size for file in files)
    return Leftover(kind, name, str(path), dated.stat().st_mtime, size)
