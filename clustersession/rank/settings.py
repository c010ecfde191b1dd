"""What a script has made of the variables with which ranks find each other."""

import os
from collections.abc import Iterable, Iterator
from types import FrameType

_VARIABLES = (
    *("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES"),
)
_given: dict[str, str | None] = {}


def remember() -> None:
    _given.update({name: os.environ.get(name) for name in _VARIABLES})


def given(name: str) -> str | None:
    return _given.get(name)


def changes(frames: Iterable[FrameType]) -> tuple[str, ...]:
    """The frames may show what `init_process_group` was called with."""
    found = [
        f"set {name} to {os.environ.get(name) or 'nothing'}"
        + (f", where it was given {value}" if value else "")
        for name, value in _given.items()
        if _plain(os.environ.get(name)) != _plain(value)
    ]
    for frame in frames:
        if frame.f_code.co_name == "init_process_group" and "world_size" in frame.f_locals:
            found += _odd_arguments(frame)
    return tuple(dict.fromkeys(found))


def _odd_arguments(frame: FrameType) -> Iterator[str]:
    arguments = frame.f_locals
    for name in ("rank", "world_size"):
        value, ours = arguments.get(name, -1), _given.get(name.upper())
        if ours and value != -1 and str(value) not in (ours, os.environ.get(name.upper())):
            yield f"passed {name}={value}, where {name.upper()} is {ours}"
    address = f"{_plain(_given.get('MASTER_ADDR'))}:{_given.get('MASTER_PORT')}"
    method = str(arguments.get("init_method") or "env://")
    if not method.startswith("env:") and address not in (_plain(method) or ""):
        yield f"passed init_method={method!r}, where rank 0's address is {address}"


def _plain(value: str | None) -> str | None:
    return value and value.replace("localhost", "127.0.0.1")
