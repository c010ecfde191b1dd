"""A cell worker's line to its agent."""

import contextlib
import io
import os
import select
import selectors
import threading
from collections.abc import Callable, Iterator

from clustersession.model.display import Shown
from clustersession.protocol import codec, frames
from clustersession.rank import channel
from clustersession.runtimes.cells.messages import (
    Assignment,
    CellUpdate,
    Finished,
    JobAssignment,
    Listening,
    Prompt,
    Show,
    WantsJob,
)

_Message = Assignment | JobAssignment


class AgentChannel:
    """The main thread reads it while idle, which spares a short cell the waking of a second one."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.assignment: Assignment | None = None
        self.job_assignment: JobAssignment | None = None
        self.left_job = 0  # the last job that has
        self._folder, self._on_change = channel.worker_folder(), on_change
        self._changed = threading.Condition()
        self._selector = selectors.DefaultSelector()
        self._socket = channel.connect()
        self._messages = io.FileIO(self._socket.fileno(), closefd=False)  # no buffer hides one
        self._socket.sendall(frames.pack(Listening()))
        threading.Thread(
            target=self._listen, name="clustersession-assignments", daemon=True
        ).start()

    @property
    def is_in_job(self) -> bool:
        return self.job_assignment is not None and self.job_assignment.worker != self.left_job

    def read_until(self, condition: Callable[[], object]) -> None:
        with self._changed:
            while not condition():
                self._read()

    @contextlib.contextmanager
    def heard_in_background(self) -> Iterator[None]:
        self._selector.register(self._socket.fileno(), selectors.EVENT_READ)
        pid = os.getpid()
        try:
            yield
        finally:
            if os.getpid() != pid:  # a child of the cell's own fork, which shares the selector
                os._exit(0)
            self._selector.unregister(self._socket.fileno())

    def wait(self, condition: Callable[[], object]) -> None:
        """Wait until what the background thread hears makes the condition true."""
        with self._changed:
            self._changed.wait_for(condition)

    def finish(self, assignment: Assignment, finished: Finished) -> None:
        self._socket.sendall(frames.pack(CellUpdate(assignment.id, finished)))

    def ask(self, request: WantsJob | Prompt) -> None:
        """Send it on a connection of its own, since an interrupt can cut it short."""
        assert self.assignment is not None
        channel.tell(CellUpdate(self.assignment.id, request), self._folder)

    def show(self, shown: Shown) -> None:
        channel.tell(Show(codec.to_line(shown)), self._folder)

    def _listen(self) -> None:
        while True:
            self._selector.select()
            with self._changed:
                if _is_readable(self._socket.fileno()):  # the main thread may have been first
                    self._read()
                    self._changed.notify_all()
            self._on_change()

    def _read(self) -> None:
        try:
            message: _Message = frames.read(_Message, self._messages)
        except (EOFError, OSError):
            os._exit(1)  # without its agent, nobody can reach it again
        if isinstance(message, Assignment):
            self.assignment = message
        else:
            self.job_assignment = message


def _is_readable(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))
