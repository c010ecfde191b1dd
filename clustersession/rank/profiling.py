"""Records torch.profiler over a few steps of a running script, when the agent asks.

The profiler records the thread that starts it, so it is started and stopped from inside the
script's own optimizer steps, or else its reports. Until a profile is asked for, nothing is hooked.
"""

import _thread
import atexit
import contextlib
import functools
import os
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from clustersession.model.debug import log_and_ignore
from clustersession.model.debugging import Profilable, ProfileOrder, Recording
from clustersession.protocol import frames
from clustersession.rank import channel, reporting

# Starting and stopping take long, and a peer may do so a step apart. Those steps are left out.
_STEPS_BEFORE, _STEPS_AFTER = 2, 1
_IMPORT_SECONDS = 10.0  # for a script that has only just started to begin importing torch
_DELIVERY_SECONDS = 60.0  # that a script's exit waits
_SILENT = "6"  # or Kineto prints a line at each start and stop
_OWN_PROFILER = "the script runs a profiler of its own"
_under_way: list["_Recorder"] = []


def listen(folder: str) -> None:
    atexit.register(finish)
    with log_and_ignore(OSError):
        # Not through `threading`, where a script that joins all threads would find it.
        _thread.start_new_thread(_serve, (channel.connect(folder), folder))


def finish() -> None:
    """The job's code has ended, so hand in what has been recorded."""
    for recorder in _under_way[:]:
        recorder.end_early()


def _serve(agent: socket.socket, folder: str) -> None:
    with log_and_ignore(EOFError, OSError), agent.makefile("rb") as orders:
        agent.sendall(frames.pack(Profilable()))
        while True:
            order: ProfileOrder = frames.read(ProfileOrder, orders)
            recorder = _Recorder(order.steps)
            _under_way.append(recorder)
            try:
                recording = recorder.record(Path(folder, "trace.json"))
            except Exception as error:
                recording = Recording(error=str(error) or repr(error))
            channel.deliver_pickled(order.blob, frames.pack(recording))
            recorder.delivered.set()
            _under_way.clear()


class _Recorder:
    def __init__(self, steps: int) -> None:
        self.delivered = threading.Event()
        self._steps, self._pid = steps, os.getpid()
        self._profiler: Any = None
        self._source: object = None  # the optimizer whose steps count, or the reports
        self._reported: int | None = None
        self._boundaries: list[int] = []
        self._failure = ""
        self._ended = threading.Event()

    def record(self, file: Path) -> Recording:
        import gzip

        torch = self._wait_for_torch()
        with (
            _before(torch.optim.Optimizer, "_optimizer_step_code", self._boundary),
            _before(reporting.Reporter, "send", self._report),
            _before(torch.autograd.profiler.profile, "_prepare_trace", self._give_way),
        ):
            self._ended.wait()
        if self._failure or len(self._boundaries) < 2:
            return Recording(error=self._failure or "it ended before a whole step was recorded")
        first = max(0, min(_STEPS_BEFORE, len(self._boundaries) - self._steps - 1))
        try:
            self._profiler.export_chrome_trace(str(file))
            trace = gzip.compress(file.read_bytes(), compresslevel=1)
        finally:
            file.unlink(missing_ok=True)
        return Recording(trace, tuple(self._boundaries[first : first + self._steps + 1]))

    def end_early(self) -> None:
        if os.getpid() == self._pid and self._profiler:
            self._stop()
            self.delivered.wait(_DELIVERY_SECONDS)
        self._ended.set()

    def _wait_for_torch(self) -> Any:
        give_up = time.monotonic() + _IMPORT_SECONDS
        while not hasattr(sys.modules.get("torch"), "profiler"):
            if "torch" not in sys.modules and time.monotonic() > give_up:
                raise RuntimeError("the script has not imported torch")
            time.sleep(0.05)
        import torch  # waits for the script's own import to finish

        return torch

    def _report(self, _reporter: object, step: int | None, *_: object, **__: object) -> None:
        """Reports count only once a whole step has passed without an optimizer's."""
        if step is not None and step != self._reported:
            before, self._reported = self._reported, step
            if before is not None:
                self._boundary(reporting)

    def _boundary(self, source: object) -> None:
        if self._ended.is_set() or os.getpid() != self._pid:
            return
        if self._source is None:
            self._source = source
            self._start()
        if source is self._source:
            self._boundaries.append(time.time_ns())
            if len(self._boundaries) > _STEPS_BEFORE + self._steps + _STEPS_AFTER:
                self._stop()

    def _give_way(self, _profile: object) -> None:
        """Torch would raise in the script at a second profiler."""
        if self._profiler:
            self._failure = self._failure or ("" if self._ended.is_set() else _OWN_PROFILER)
            self._stop()

    def _start(self) -> None:
        torch = sys.modules["torch"]
        try:
            if torch.autograd._profiler_enabled():
                raise RuntimeError(_OWN_PROFILER)
            kinds = torch.profiler.ProfilerActivity
            on_gpu = [kinds.CUDA] if torch.cuda.is_initialized() else []
            if not on_gpu:  # on a GPU, its log says why no kernel is recorded
                os.environ.setdefault("KINETO_LOG_LEVEL", _SILENT)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # its advice is for those who call it themselves
                profiler = torch.profiler.profile(activities=[kinds.CPU, *on_gpu])
                profiler.start()
            self._profiler = profiler
        except Exception as error:  # nothing of this may end the script
            self._failure = str(error)
            self._ended.set()

    def _stop(self) -> None:
        try:
            if not self._ended.is_set():
                self._profiler.stop()
        except Exception as error:
            self._failure = str(error)
        self._ended.set()


@contextlib.contextmanager
def _before(kind: type, name: str, listener: Callable[..., None]) -> Iterator[None]:
    """Call the listener before that method. Adding one of torch's hooks from this thread could
    break the script's iteration over them.
    """
    method = getattr(kind, name)

    @functools.wraps(method)
    def announced(*args: Any, **kwargs: Any) -> Any:
        listener(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(kind, name, announced)
    try:
        yield
    finally:
        setattr(kind, name, method)
