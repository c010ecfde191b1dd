"""Lets the agent see where this rank is, without the right to trace it."""

import _thread
import faulthandler
import linecache
import os
import re
import socket
import sys
import traceback
import types
from typing import Any

from clustersession.model.debug import log_and_ignore
from clustersession.model.evidence import RankFacts
from clustersession.model.frames import Frame
from clustersession.protocol import frames, rank
from clustersession.rank import channel, exceptions, facts, flight_recorder

_DEEPEST = 200
_MPI_CALL = re.compile(
    r"(?<!functools)(?<!torch)\.(barrier|bcast|(?:all)?(?:reduce|gatherv?)|scatterv?|alltoallv?"
    r"|sendrecv|send|recv|probe|waitall)\(",
    re.IGNORECASE,
)
tasks = types.SimpleNamespace(begun=0)  # a Ray worker's tasks count as progress, like collectives


def open_up(folder: str) -> None:
    """Answer from a thread, or from a signal handler while C code holds the interpreter's lock."""
    with log_and_ignore(OSError):
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        dump = os.open(f"{folder}/{rank.DUMP}{os.getpid()}", flags, 0o600)
        faulthandler.register(rank.DUMP_SIGNAL, dump, all_threads=True, chain=True)
        if not faulthandler.is_enabled():
            faulthandler.enable(dump, all_threads=False)
        # Not through `threading`, where a script that joins all threads would find it.
        _thread.start_new_thread(_answer, (channel.connect(folder), _thread.get_ident()))


def _answer(agent: socket.socket, main: int) -> None:
    with log_and_ignore(OSError):
        agent.sendall(frames.pack(rank.Inspectable(os.getpid())))
        while agent.recv(1):
            agent.sendall(frames.pack(_sample(main)))


def _sample(main: int) -> rank.StackSample:
    innermost, trace = sys._current_frames().get(main), flight_recorder.Trace()
    stack, count = exceptions.frames_above(innermost)[-_DEEPEST:], flight_recorder.count()
    known = RankFacts()
    with log_and_ignore(Exception):  # the script changes what is read meanwhile
        walk = traceback.walk_stack(innermost) if innermost else ()
        known = facts.gather(trace, (frame for frame, _ in walk))
    collectives = tasks.begun + (count or 0) if tasks.begun or count is not None else None
    return rank.StackSample(
        os.getpid(),
        stack,
        collectives,
        _handling(main),
        trace.nccl_groups(),
        _mpi_call(stack),
        known,
    )


def _handling(thread: int) -> str:
    held: Any = sys._current_exceptions().get(thread)
    error = held[1] if isinstance(held, tuple) else held  # a tuple before Python 3.12
    if not isinstance(error, Exception):
        return ""
    return traceback.format_exception_only(error)[-1].splitlines()[0][:200]


def _mpi_call(stack: tuple[Frame, ...]) -> str:
    """mpi4py is compiled, so only the line that calls it shows that a rank is in there."""
    if not stack or "mpi4py.MPI" not in sys.modules:
        return ""
    called = _MPI_CALL.search(linecache.getline(stack[-1].file, stack[-1].line))
    return called[1] if called else ""
