"""The libraries that travel in the bundle."""

import os
import sys


def add_bundled_libraries(first: bool = False) -> None:
    """Last on the path by default, so that a copy of the user's own is preferred."""
    bundle = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    libraries = os.path.join(bundle, "_libraries")
    if os.path.isdir(libraries) and libraries not in sys.path:
        sys.path.insert(0 if first else len(sys.path), libraries)
