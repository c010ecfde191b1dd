"""What a rank says about a cell that did not get to its end."""

import bdb
import sys
import traceback

from clustersession.elastic.group import is_transport_error
from clustersession.rank import evaluation
from clustersession.runtimes.cells.messages import Finished
from clustersession.runtimes.cells.worker.interrupts import InterruptibleTask

SETUP_COMMUNICATES = (
    "A --setup cell may not communicate, since each new rank replays it alone. "
    "Move this to an ordinary cell."
)
_OLD_GROUP = "A group of your own ends when a cell fails or the ranks change; make it again."
_HINTS = {
    "initialize the default process group twice": "Cells have one: remove init_process_group().",
    "is not registered, please create group": _OLD_GROUP,
    "not initialized in the world group map": _OLD_GROUP,
    "Default process group has not been initialized": (
        "A rank that joins a training cell has no group until the loop, so the cell must not "
        "communicate before it."
    ),
}


class CellError(Exception):
    """An error that is shown as its text alone, with no traceback of ours."""


def describe_failure(error: BaseException, task: InterruptibleTask) -> Finished:
    if task.fault or isinstance(error, CellError):
        return Finished(traceback_with_message(error, task.fault) if task.fault else str(error))
    stopped = isinstance(error, KeyboardInterrupt | bdb.BdbQuit | EOFError)
    echo = (task.halted and stopped) or is_transport_error(error)
    text = evaluation.describe(error)
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    vars(sys)["last_exc"] = error  # all these for pdb.pm() and %debug
    return Finished(text + next((hint for sign, hint in _HINTS.items() if sign in text), ""), echo)


def traceback_with_message(error: BaseException, message: str) -> str:
    """The cell's own lines of the traceback, with our message in place of the exception."""
    while error.__context__ and not _own_lines(error):
        error = error.__context__
    return "".join(["Traceback (most recent call last):\n", *_own_lines(error), message])


def passes_through_collective(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return any(module.startswith(("torch.distributed", "torch.nn.parallel")) for module in modules)


def _own_lines(error: BaseException) -> list[str]:
    frames = traceback.extract_tb(error.__traceback__)
    return traceback.format_list([frame for frame in frames if frame.filename.startswith("<cell")])
