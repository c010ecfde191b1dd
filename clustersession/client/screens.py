"""Where the output of cells goes: a terminal or a file, or the notebook that we run in."""

import shutil
import sys
import time
from typing import Any

from clustersession.model.display import Shown
from clustersession.model.words import counted

# Jupyter drops all output above 1 MB or 1,000 messages a second, measured over three seconds.
_BURST_BYTES = 1_500_000
_BYTES_A_SECOND = 400_000
_MESSAGE_BYTES = 2000
_GREY, _PLAIN = "\x1b[38;5;244m", "\x1b[0m"  # It reads on light and on dark.


def kernel_shell() -> Any:
    """IPython's shell, if this process is a notebook's kernel."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return shell if hasattr(shell, "kernel") else None


def running_cell_number() -> int:
    """As the notebook shows it beside the cell, or 0 outside a notebook's cell."""
    shell = kernel_shell()
    running = shell and shell.displayhook.exec_result
    return (running and running.execution_count) or 0


def find_screen() -> "Screen":
    return NotebookScreen(shell) if (shell := kernel_shell()) else Screen()


class Screen:
    def __init__(self) -> None:
        self._drawn, self._stream = "", "stdout"
        self._pending: list[str] = []

    def write(self, stream: str, line: str) -> None:
        if stream != self._stream:
            self.flush()
        self._stream = stream
        self._pending.append(line)

    def notice(self, message: str) -> None:
        self.write("stderr", message)

    def flush(self) -> None:
        if lines := self._pending:
            self._pending = []
            self._erase()
            stream = sys.stdout if self._stream == "stdout" else sys.stderr
            stream.write("\n".join(lines) + "\n")
            stream.flush()

    def show(self, label: str, shown: Shown) -> None:
        for line in shown.data.get("text/plain", "").splitlines():
            self.write("stdout", label + line)

    def draw(self, line: str) -> None:
        """The one line that is still changing, such as a progress bar."""
        self.flush()
        if line != self._drawn and sys.stderr.isatty():
            self._drawn = line
            width = shutil.get_terminal_size().columns - 1
            print(f"\r\x1b[K{line[:width]}", end="", file=sys.stderr, flush=True)

    def finish_bar(self, stream: str, line: str) -> None:
        self.write(stream, line)

    def close(self) -> None:
        self.draw("")

    def _erase(self) -> None:
        if self._drawn:
            self.draw("")


class NotebookScreen(Screen):
    def __init__(self, shell: Any) -> None:
        super().__init__()
        self._shell = shell
        self._bar: str | None = None  # the display that is redrawn
        self._allowance, self._topped_up, self._dropped = _BURST_BYTES, time.monotonic(), 0

    def write(self, stream: str, line: str) -> None:
        cost = len(line) + 1 + (0 if stream == self._stream else _MESSAGE_BYTES)
        if self._dropped or cost > self._allowance:
            self._dropped += 1
        else:
            self._allowance -= cost
            super().write(stream, line)

    def notice(self, message: str) -> None:
        """A notebook has stderr on red, which is for warnings alone."""
        if message.startswith("Warning"):
            super().notice(message)
        else:
            self.write("stdout", f"{_GREY}{message}{_PLAIN}")

    def show(self, label: str, shown: Shown) -> None:
        self.flush()
        publisher, data = self._shell.display_pub, shown.data
        if shown.action == "clear":
            self._bar, self._drawn = None, ""
            publisher.clear_output(wait=True)
            return
        if data.keys() == {"text/plain"}:
            data = {"text/plain": label + data["text/plain"].replace("\n", "\n" + " " * len(label))}
        elif shown.action == "display":
            publisher.publish({"text/plain": label.strip()})
        transient = {"display_id": shown.id} if shown.id else None
        publisher.publish(
            data, shown.metadata, transient=transient, update=shown.action == "update"
        )

    def draw(self, line: str) -> None:
        self._top_up()
        self.flush()
        if line != self._drawn:
            known, self._drawn = self._bar is not None, line
            self._bar = self._bar or f"clustersession-{time.time_ns()}"
            transient = {"display_id": self._bar}
            self._shell.display_pub.publish({"text/plain": line}, transient=transient, update=known)

    def finish_bar(self, stream: str, line: str) -> None:
        if self._bar is None:
            self.write(stream, line)
        else:
            self.draw(line)
            self._bar, self._drawn = None, ""

    def close(self) -> None:
        self._allowance = _BURST_BYTES
        super().close()

    def _erase(self) -> None:
        pass  # its display stays where it is

    def _top_up(self) -> None:
        now = time.monotonic()
        earned = int((now - self._topped_up) * _BYTES_A_SECOND)
        self._allowance, self._topped_up = min(_BURST_BYTES, self._allowance + earned), now
        if self._dropped and self._allowance >= _BYTES_A_SECOND:
            lines, self._dropped = counted(self._dropped, "line"), 0
            self.write("stderr", f"{lines} came too fast to show; `%cluster logs` has them.")
