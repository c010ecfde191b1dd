"""Splits each step's time into loading data, computing, and waiting for the other ranks."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from clustersession.elastic import torch_private
from clustersession.model.status import Split

_APART_SECONDS = 0.25  # of quick steps only a sample is timed, to keep their cost down
_Mark = Any  # a time, or an event of a GPU, which waits in its own time while the CPU runs ahead


class Stopwatch:
    def __init__(self) -> None:
        self._began = self._loaded = 0.0
        self._marks: list[_Mark] = []  # each wait's beginning and end
        self._on_gpu = self._is_timed = False
        self._hook: RemovableHandle | None = None

    def begin(self) -> None:
        now = time.perf_counter()
        self._is_timed = now - self._began >= _APART_SECONDS
        if self._is_timed:
            self._began, self._marks = now, []

    def loaded(self, parameters: Sequence[torch.Tensor]) -> None:
        if not self._is_timed:
            return
        self._loaded, self._on_gpu = time.perf_counter(), parameters[0].is_cuda
        if last := [parameter for parameter in parameters[-8:] if parameter.requires_grad]:
            self._hook = last[-1].register_hook(self._in_backward)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        began = self._mark() if self._hook else None
        yield
        if began is not None:
            self._marks += (began, self._mark())

    def unhook(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None

    def end(self) -> Split | None:
        if not self._is_timed:
            return None
        work = time.perf_counter() - self._loaded
        wait = sum(map(_between, self._marks[::2], self._marks[1::2]))
        parts = (self._loaded - self._began, max(0.0, work - wait), wait)
        return Split(*(round(part, 5) for part in parts))

    def _in_backward(self, _: torch.Tensor) -> None:
        """DDP waits in a callback that it queues after this one, and so before the second."""

        def computed() -> None:
            began = self._mark()
            torch_private.after_backward(lambda: self._marks.extend((began, self._mark())))

        torch_private.after_backward(computed)

    def _mark(self) -> _Mark:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def _between(began: _Mark, ended: _Mark) -> float:
    if isinstance(began, float):
        return float(ended - began)
    return float(began.elapsed_time(ended)) / 1000 if began.query() and ended.query() else 0.0
