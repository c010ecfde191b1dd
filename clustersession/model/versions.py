"""The oldest torch and Ray that a node may have. A test keeps them equal to pyproject.toml's."""

import re
import sys

from clustersession.model.errors import ClusterError

OLDEST = {"torch": "2.10", "ray": "2.61"}


def is_too_old(package: str, version: str) -> bool:
    return _release(version) < _release(OLDEST[package])


def require(package: str, version: str, needed_for: str) -> None:
    if is_too_old(package, version):
        raise ClusterError(
            f"{sys.executable} has {package} {version}, and {needed_for} need {OLDEST[package]} or "
            "newer. Upgrade it, or choose another environment with `python=` or `setup=`."
        )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
