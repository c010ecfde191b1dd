"""What a rank says about a cell that did not get to its end."""

import bdb
import traceback

from clustersession.cells.halting import Task
from clustersession.elastic.group import is_transport_error
from clustersession.model.cells import Finished
from clustersession.worker import evaluation

NO_TALKING = (
    "A --setup cell may not communicate, since each new rank replays it alone. "
    "Move this to an ordinary cell."
)
_HINTS = {
    "initialize the default process group twice": "Cells have one: remove init_process_group().",
    "is not registered, please create group": "Make it again: a group ends with a failed cell.",
}


class Verdict(Exception):
    """Its text is the whole error."""


def finished_by(error: BaseException, task: Task) -> Finished:
    if task.verdict or isinstance(error, Verdict):
        return Finished(cut_short(error, task.verdict) if task.verdict else str(error))
    stopped = isinstance(error, KeyboardInterrupt | bdb.BdbQuit | EOFError)
    echo = (task.halted and stopped) or is_transport_error(error)
    text = evaluation.describe(error)
    return Finished(text + "".join(hint for sign, hint in _HINTS.items() if sign in text), echo)


def cut_short(error: BaseException, verdict: str) -> str:
    """The cell's own lines of the traceback, with our verdict in place of the exception."""
    while error.__context__ and not _own_lines(error):
        error = error.__context__
    return "".join(["Traceback (most recent call last):\n", *_own_lines(error), verdict])


def passes_through_collective(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return any(module.startswith(("torch.distributed", "torch.nn.parallel")) for module in modules)


def _own_lines(error: BaseException) -> list[str]:
    frames = traceback.extract_tb(error.__traceback__)
    return traceback.format_list([frame for frame in frames if frame.filename.startswith("<cell")])
