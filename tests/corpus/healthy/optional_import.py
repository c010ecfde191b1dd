"""An import that may fail does fail."""

import traceback

from kit import replica, step

try:
    import apex  # noqa: F401
except ImportError:
    traceback.print_exc()
step(*replica())
