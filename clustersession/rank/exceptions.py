"""Records exceptions where they are handled. Code that raises none pays nothing for that.

No exception is kept, only a description: a traceback would keep its frames' tensors alive, and
the script that has just run out of memory could not try again.
"""

import _thread
import builtins
import functools
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from dataclasses import dataclass
from multiprocessing import pool, popen_fork, process
from types import FrameType
from typing import Any

from clustersession.model.debug import log_and_ignore
from clustersession.model.evidence import ErrorRecord, Fate, RaisedError
from clustersession.model.frames import Frame
from clustersession.model.words import signal_name
from clustersession.rank import except_clauses

_MOST_KEPT = 32
_LONGEST_CHAIN, _MOST_FRAMES = 6, 40
_MESSAGE_HEAD, _MESSAGE_TAIL = 1000, 3000  # a loader's or Ray's has its cause at the end
_REST_SECONDS = 0.1  # a line that raises more often than this is only counted
_NOT_ERRORS = (StopIteration, StopAsyncIteration)


@dataclass
class HandledError:
    chain: tuple[RaisedError, ...]
    fate: Fate
    thread: str
    handler: tuple[Frame, ...]  # the stack of the frame that caught it
    described_at: float
    time: float
    count: int
    is_hooked: bool = False  # each catch is seen, so what its handler prints is no news

    def record(self) -> ErrorRecord:
        return ErrorRecord(self.chain, self.fate, self.thread, self.time, self.count)


_handled: dict[object, HandledError] = {}
_describing: set[int] = set()  # threads; an exception's `__str__` can print, or handle another


def install() -> None:
    setattr(builtins, except_clauses.HOOK, _in_except_clause)
    for stream in (sys.stdout, sys.stderr):
        _watch_writes(stream)
    _watch_threads()
    _watch_futures()
    _watch_children()


def handled() -> list[HandledError]:
    """The oldest first."""
    return sorted(_handled.copy().values(), key=lambda each: each.time)


def caught_at(error: BaseException) -> float:
    """Its handler may have run for long since, as one that trains again does."""
    known = _handled.get(_key(error))
    return known.time if known and known.is_hooked else time.time()


def look_for_dead_children() -> None:
    """Without reaping them, which is for the script to do."""
    for child in list(vars(process)["_children"]):
        with log_and_ignore(OSError, AttributeError, TypeError, ValueError):
            ended = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ended and ended.si_code != os.CLD_EXITED:
                _note_signal(child._popen, ended.si_status)


def chain_of(last: BaseException) -> tuple[RaisedError, ...]:
    chain: list[RaisedError] = []
    error: BaseException | None = last
    is_cause = False
    while error is not None and len(chain) < _LONGEST_CHAIN:
        chain.insert(0, _describe(error, is_cause))
        is_cause = error.__cause__ is not None
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return tuple(chain)


def frames_above(frame: FrameType | None) -> tuple[Frame, ...]:
    """The outermost first."""
    return _frames(traceback.walk_stack(frame))[::-1] if frame else ()


def _in_except_clause() -> None:
    if not _is_compiled():
        _note(sys.exc_info()[1], "handled", 1)


def _is_compiled() -> bool:
    """`torch.compile` traces this call, or else would try to compile each frame that it makes."""
    compiler = sys.modules.get("torch.compiler")
    if compiler and hasattr(compiler, "is_compiling") and compiler.is_compiling():
        return True
    frames = sys.modules.get("torch._C._dynamo.eval_frame")
    return bool(getattr(frames, "get_eval_frame_callback", bool)())


def _watch_writes(stream: Any) -> None:
    """Whatever handler prints or logs is seen, also in a library or in a pickled function."""
    write = stream.write

    @functools.wraps(write)
    def noting_write(text: str) -> Any:
        if (error := sys.exc_info()[1]) is not None and not _is_compiled():
            _note(error, "handled", 0)
        return write(text)

    stream.write = noting_write


def _watch_threads() -> None:
    report = threading.excepthook

    def note_and_report(arguments: Any) -> None:
        _note(arguments.exc_value, "thread", 1)
        report(arguments)

    threading.excepthook = note_and_report


def _watch_futures() -> None:
    set_exception = Future.set_exception

    @functools.wraps(set_exception)
    def note_and_set(future: Future[Any], exception: BaseException | None) -> None:
        _note(exception, "task", 1)
        set_exception(future, exception)

    Future.set_exception = note_and_set  # type: ignore[method-assign, assignment]
    result: Any = pool.ApplyResult
    set_result = result._set

    def note_and_set_result(self: Any, index: int, outcome: tuple[bool, Any]) -> None:
        if not outcome[0]:
            _note(outcome[1], "task", 1)
        set_result(self, index, outcome)

    result._set = note_and_set_result


def _watch_children() -> None:
    """A pool replaces a worker that has died, and its task is then waited for in vain."""
    child: Any = popen_fork.Popen
    poll, kill = child.poll, child.kill

    def poll_and_note(self: Any, *args: Any, **kwargs: Any) -> Any:
        code = poll(self, *args, **kwargs)
        if code is not None and code < 0:
            _note_signal(self, -code)
        return code

    def mark_and_kill(self: Any) -> None:
        self.is_accounted_for = True
        kill(self)

    child.poll, child.kill = poll_and_note, mark_and_kill


def _note_signal(child: Any, number: int) -> None:
    if number != signal.SIGTERM and not getattr(child, "is_accounted_for", False):
        child.is_accounted_for, now = True, time.time()
        chain = (RaisedError(signal_name(number)),)
        _handled[number] = HandledError(chain, "child", "", (), now, now, 1)


def _note(error: BaseException | None, fate: Fate, count: int) -> None:
    if not isinstance(error, Exception) or isinstance(error, _NOT_ERRORS):
        return
    key, now = _key(error), time.time()
    if known := _handled.get(key):
        if known.is_hooked and not count:
            return
        known.time, known.count = now, known.count + count
        if now - known.described_at < _REST_SECONDS:
            return
    if (thread := _thread.get_ident()) in _describing:
        return
    _describing.add(thread)
    try:
        with log_and_ignore(Exception):  # the script's own handler matters more
            _keep(key, error, known.fate if known else fate, known.count if known else 1, now)
            if kept := _handled.get(key):
                kept.is_hooked = count > 0
    finally:
        _describing.discard(thread)


def _key(error: BaseException) -> object:
    trace = error.__traceback__
    return type(error), trace and trace.tb_frame.f_code, trace and trace.tb_lasti


def _keep(key: object, error: Exception, fate: Fate, count: int, now: float) -> None:
    chain, trace = chain_of(error), error.__traceback__
    if fate == "handled" and not any(frame.is_users for frame in chain[-1].frames):
        return  # a library's own business
    handler = frames_above(trace.tb_frame if trace else None)
    name = threading.current_thread().name
    _handled.pop(key, None)
    _handled[key] = HandledError(chain, fate, name, handler, now, now, count)
    if len(_handled) > _MOST_KEPT:
        keys = list(_handled)
        del _handled[next((k for k in keys if _handled[k].fate == "handled"), keys[0])]


def _describe(error: BaseException, is_cause: bool) -> RaisedError:
    try:
        message = str(error)
    except Exception:
        message = ""
    if len(message) > _MESSAGE_HEAD + _MESSAGE_TAIL:
        message = f"{message[:_MESSAGE_HEAD]}\n{message[-_MESSAGE_TAIL:]}"
    frames = _frames(traceback.walk_tb(error.__traceback__))
    if len(frames) > _MOST_FRAMES:
        frames = frames[: _MOST_FRAMES // 2] + frames[-_MOST_FRAMES // 2 :]
    own, *bases = map(_name_of, type(error).__mro__[:-1])
    errno = error.errno if isinstance(error, OSError) and isinstance(error.errno, int) else None
    return RaisedError(own, message, frames, tuple(bases), errno, _subject(error), is_cause)


def _subject(error: BaseException) -> str:
    if isinstance(error, ImportError):
        return str(error.name or "")
    path = error.filename if isinstance(error, OSError) else None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_torchs = frame.f_globals.get("__name__") == "torch.serialization"
        if is_torchs and frame.f_code.co_name == "save":  # whose errors name no file
            path = path or frame.f_locals.get("f")
    return os.path.abspath(os.fsdecode(path)) if isinstance(path, str | os.PathLike) else ""


def _name_of(kind: type) -> str:
    is_built_in = kind.__module__ == "builtins"
    return kind.__name__ if is_built_in else f"{kind.__module__}.{kind.__name__}"


def _frames(walk: Any) -> tuple[Frame, ...]:
    return tuple(Frame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walk)
