"""A cell worker's line to its agent. A thread listens, so that it hears while a cell runs."""

import os
import threading
from collections.abc import Callable

from clustersession.model.cells import CellNews, Duty, Finished, Prompt, Shown, WantsJob
from clustersession.wire import codec, frames
from clustersession.wire.rank import Listening, Lodging, Show
from clustersession.worker import channel


class Line:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.duty: Duty | None = None
        self.lodging: Lodging | None = None
        self.departed = 0  # the last guest that has
        self._folder, self._on_change = channel.worker_folder(), on_change
        self._changed = threading.Condition()
        self._socket = channel.connect()
        self._socket.sendall(frames.pack(Listening()))

    @property
    def is_lodged(self) -> bool:
        return self.lodging is not None and self.lodging.guest != self.departed

    def start(self) -> None:
        threading.Thread(target=self._listen, name="clustersession-duties", daemon=True).start()

    def wait(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, seconds))

    def finish(self, duty: int, finished: Finished) -> None:
        self._socket.sendall(frames.pack(CellNews(0, duty, finished)))

    def ask(self, duty: int, wish: WantsJob | Prompt) -> None:
        """On a connection of its own, since an interrupt can cut it short."""
        channel.tell(CellNews(0, duty, wish), self._folder)

    def show(self, shown: Shown) -> None:
        channel.tell(Show(codec.to_line(shown)), self._folder)

    def _listen(self) -> None:
        with self._socket.makefile("rb") as messages:
            while True:
                try:
                    message: Duty | Lodging = frames.read(Duty | Lodging, messages)
                except (EOFError, OSError):
                    os._exit(1)  # without its agent, nobody can reach it again
                with self._changed:
                    if isinstance(message, Duty):
                        self.duty = message
                    else:
                        self.lodging = message
                    self._changed.notify_all()
                self._on_change()
