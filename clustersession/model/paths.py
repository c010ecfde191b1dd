"""Paths as a job names them, relative to its working folder."""


def is_outside(path: str) -> bool:
    return path == ".." or path.startswith(("/", "~", "../"))
