"""The libraries that travel in the bundle."""

import importlib
import os
import sys
from typing import Any

_LIBRARIES = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "_libraries")


def add_bundled_libraries(first: bool = False) -> None:
    """Last on the path by default, so that a copy of the user's own is preferred."""
    if os.path.isdir(_LIBRARIES) and _LIBRARIES not in sys.path:
        sys.path.insert(0 if first else len(sys.path), _LIBRARIES)


def import_cloudpickle() -> Any:
    """The client's own, since a node's may be too old to read what that one writes."""
    add_bundled_libraries()  # for the processes that a rank starts
    sys.path.insert(0, _LIBRARIES)
    try:
        return importlib.import_module("cloudpickle")
    finally:
        sys.path.remove(_LIBRARIES)
