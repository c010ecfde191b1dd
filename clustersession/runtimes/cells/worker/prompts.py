"""Puts a rank's `input()`, and so its debugger's prompt, to the person in the notebook."""

import builtins
import contextlib
import sys
from types import FrameType
from typing import Any

from clustersession.model.errors import BadInput
from clustersession.model.orders import NO_JOB
from clustersession.rank import channel, displays
from clustersession.runtimes.cells.messages import Cell, Prompt
from clustersession.runtimes.cells.worker.agent_channel import AgentChannel


class RemoteInput:
    def __init__(self, line: AgentChannel) -> None:
        self._line, self._asked = line, 0
        vars(builtins)["input"], sys.breakpointhook = self.input, self._breakpoint

    def input(self, prompt: object = "") -> str:
        line = self._line
        assert line.assignment is not None
        if not isinstance(line.assignment.task, Cell):
            raise EOFError("Nobody is asked about a cell that a new rank runs by itself.")
        if displays.is_captured():
            raise BadInput("A --live cell cannot prompt: the whole job would wait for the answer.")
        self._asked = number = self._asked + 1
        line.ask(Prompt(number, str(prompt)))

        def is_halted() -> bool:
            evicted = (
                line.job_assignment is not None and line.job_assignment.evicted and line.is_in_job
            )
            return evicted or line.assignment is None or line.assignment.halts > 0

        line.wait(lambda: is_halted() or (line.assignment and line.assignment.answered == number))
        if line.assignment.answered != number or line.assignment.answer is None:
            raise EOFError("Nobody has answered this rank's prompt.")
        return line.assignment.answer

    def _breakpoint(self, *_: Any, **__: Any) -> None:
        """In a job that no notebook is waiting for, the prompt is `job.debug()`'s."""
        from clustersession.rank import debugger

        task = self._line.assignment and self._line.assignment.task
        is_awaited = isinstance(task, Cell) and task.kind != "background"
        if channel.job_id() != NO_JOB and not is_awaited and not displays.is_captured():
            debugger.stop_in(sys._getframe(1))
        else:
            _stop_in(sys._getframe(1))


def _stop_in(frame: FrameType) -> None:
    import pdb

    from clustersession.rank import debugger

    class Debugger(pdb.Pdb):
        def interaction(self, frame: FrameType | None, traceback: Any) -> None:
            """A cell that is a job would be taken for hung meanwhile."""
            with contextlib.ExitStack() as stack:
                if frame and channel.job_id() != NO_JOB:
                    stack.enter_context(debugger.shown_as_stopped(frame))
                super().interaction(frame, traceback)

        def get_stack(self, *place: Any) -> tuple[list[tuple[FrameType, int]], int]:
            """Leave out the frames above the cell's own."""
            stack, index = super().get_stack(*place)
            own = (n for n, (f, _) in enumerate(stack) if f.f_code.co_filename.startswith("<cell"))
            first = min(index, next(own, 0))
            return stack[first:], index - first

    Debugger(skip=["clustersession.*", "contextlib"], nosigint=True).set_trace(frame)
