"""Paths that a job writes outside its working folder."""

import os


def split_outside(path: str) -> tuple[str, str]:
    """The folder above it, and the rest, which may be a pattern."""
    above, rest = os.path.split(os.path.normpath(path))
    while any(sign in above for sign in "*?["):
        above, name = os.path.split(above)
        rest = f"{name}/{rest}"
    return above, rest


def home_of(folder: str, above: str) -> str:
    """Where a node's folder `above` is here: at the same path if we may write there."""
    path = os.path.normpath(os.path.join(folder, os.path.expanduser(above)))
    return path if os.access(path, os.W_OK) else folder
