"""Prepares a rank whose code has a breakpoint.

Its peers will wait in a collective for as long as the user takes. A collective's time limit cannot
be changed once it has begun, so the limit is lifted when each process group is made.
"""

import functools
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from clustersession.rank.after_import import after_import

_C10D = "torch.distributed.distributed_c10d"
_NO_LIMIT = timedelta(days=20)  # in milliseconds, it still fits in 32 bits


def prepare() -> None:
    import pdb

    from clustersession.rank import debugger

    pdb.set_trace = debugger.set_trace
    after_import(_C10D, "_new_process_group_helper", _lift_time_limits)


def _lift_time_limits(c10d: Any) -> None:
    c10d._new_process_group_helper = _without_limit(c10d._new_process_group_helper)
    c10d.rendezvous = _without_limit(c10d.rendezvous)


def _without_limit(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def make_patient(*args: Any, **kwargs: Any) -> Any:
        # The elastic loop needs its short limit while it connects, and lifts it afterwards.
        callers = (
            frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
        )
        if "timeout" in kwargs and "clustersession.elastic.group" not in callers:
            kwargs["timeout"] = _NO_LIMIT
            for store in (each for each in args if hasattr(each, "set_timeout")):
                store.set_timeout(_NO_LIMIT)
        return make(*args, **kwargs)

    return make_patient
