"""`breakpoint()` in a job: pdb, with the agent in place of a terminal."""

import contextlib
import io
import pdb
import socket
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from clustersession.model.debug import log_and_ignore
from clustersession.model.debugging import Breakpoint, PromptAnswer
from clustersession.protocol import frames
from clustersession.rank import channel

_MOST_CHARACTERS = 32_000  # of one command's output, which travels in the node's status
_OUR_ENTRIES = ("clustersession.rank.", "clustersession.runtimes.", "runpy")


class _Terminal(io.StringIO):
    """Collects what pdb prints, and hands it over with each prompt."""

    def __init__(self) -> None:
        super().__init__()
        self.place = ("", 0, "")
        self._agent: socket.socket | None = None

    def readline(self, _size: int = -1, /) -> str:  # type: ignore[override]
        output, newline, prompt = self._take().rpartition("\n")
        if (excess := len(output) - _MOST_CHARACTERS) > 0:
            output = f"{output[:_MOST_CHARACTERS]}\n... and {excess:,} more characters"
        try:
            self._agent = agent = self._agent or channel.connect()
            prompt = prompt[-_MOST_CHARACTERS:] or "(Pdb) "
            agent.sendall(frames.pack(Breakpoint(*self.place, prompt, output + newline)))
            with agent.makefile("rb") as answers:
                answer: PromptAnswer = frames.read(PromptAnswer, answers)
        except (EOFError, OSError):
            return ""
        return f"{answer.line}\n"

    def hang_up(self) -> None:
        print(self._take(), end="", flush=True)
        if agent := self._agent:
            self._agent = None
            with agent, log_and_ignore(OSError):
                agent.shutdown(socket.SHUT_RDWR)  # a forked child may have it open too

    def _take(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text


class _Debugger(pdb.Pdb):
    """No command of its own ends the process, which may hold hours of training."""

    passed_in: int | None = None  # the job in which the user has typed `quit`

    def __init__(self) -> None:
        self._terminal = terminal = _Terminal()
        skip = ["clustersession.*", "contextlib"]
        super().__init__(stdin=terminal, stdout=terminal, skip=skip, nosigint=True)

    def preloop(self) -> None:
        self._note_place()
        super().preloop()

    def postcmd(self, stop: bool, line: str) -> bool:
        self._note_place()
        return stop

    def set_continue(self) -> None:
        self._terminal.hang_up()
        super().set_continue()

    def get_stack(self, *place: Any) -> tuple[list[tuple[FrameType, int]], int]:
        """Leave out the frames that started the script."""
        stack, index = super().get_stack(*place)
        specs = (frame.f_globals.get("__spec__") for frame, _ in stack[:index])
        names = [getattr(spec, "name", "") for spec in specs]
        first = next(
            (n for n, name in enumerate(names) if not name.startswith(_OUR_ENTRIES)), index
        )
        return stack[first:], index - first

    def do_quit(self, arg: str) -> bool | None:
        """Go on, and pass every later breakpoint. To end the job, cancel it."""
        _Debugger.passed_in = channel.job_id()
        self.clear_all_breaks()
        return self.do_continue(arg)

    def do_run(self, arg: str) -> None:
        """A rank cannot start again by itself."""
        self.error("A rank cannot start again by itself; cancel the job and run it again.")

    do_q = do_exit = do_EOF = do_quit
    do_restart = do_run

    def _note_place(self) -> None:
        if frame := self.curframe:
            self._terminal.place = (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def set_trace(*_: Any, header: str | None = None, **__: Any) -> None:
    stop_in(sys._getframe(1), header)


def stop_in(frame: FrameType, header: str | None = None) -> None:
    if _Debugger.passed_in != channel.job_id():
        debugger = _Debugger()
        if header is not None:
            debugger.message(header)
        debugger.set_trace(frame)


@contextlib.contextmanager
def shown_as_stopped(frame: FrameType) -> Iterator[None]:
    """For a debugger that has its own way to the user."""
    place = (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
    with channel.connect() as agent:
        agent.sendall(frames.pack(Breakpoint(*place, prompt="", output="")))
        yield
