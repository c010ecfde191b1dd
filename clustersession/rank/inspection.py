"""Lets the agent see where this rank is, without the right to trace it."""

import _thread
import faulthandler
import os
import socket
import sys
import traceback
import types
from typing import Any

from clustersession.model.debug import log_and_ignore
from clustersession.model.stacks import Frame
from clustersession.protocol import frames, rank
from clustersession.rank import channel, flight_recorder

_DEEPEST = 200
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
            walk = traceback.walk_stack(sys._current_frames().get(main))
            stack = [Frame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walk]
            inward = tuple(stack[:_DEEPEST][::-1])
            sample = rank.StackSample(
                os.getpid(), inward, _collectives(), _handling(main), flight_recorder.read()
            )
            agent.sendall(frames.pack(sample))


def _handling(thread: int) -> str:
    held: Any = sys._current_exceptions().get(thread)
    error = held[1] if isinstance(held, tuple) else held  # a tuple before Python 3.12
    if not isinstance(error, Exception):
        return ""
    return traceback.format_exception_only(error)[-1].splitlines()[0][:200]


def _collectives() -> int | None:
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        groups = list(c10d._world.pg_names)
        backends = {group._get_backend(kind) for group in groups for kind in group._device_types}
        return int(tasks.begun + sum(each._get_sequence_number_for_group() for each in backends))
    except Exception:  # there is no torch, or no group just now
        return tasks.begun or None
