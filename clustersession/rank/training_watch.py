"""Watches backward passes for numbers that are not finite, and for ranks that train alone.

It reads the loss and the gradients of the first layer, which a NaN in any later layer reaches.
Those are read before DDP averages them, so they tell which rank it came from.
"""

import functools
import math
import os
import sys
import time
import weakref
from collections import deque
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from clustersession.model.debug import log_and_ignore
from clustersession.model.evidence import NotFinite, TrainingFacts
from clustersession.model.frames import Frame
from clustersession.protocol import rank
from clustersession.rank import channel, exceptions, flight_recorder, settings
from clustersession.rank.after_import import after_import

_WATCHED, _MOST_ELEMENTS = 2, 1 << 20
_LASTING = 3  # losses in a row, where no optimizer has applied them
_FEWEST_STEPS, _LONG_SILENCE = 4, 1024  # without a collective: in all, and while it still runs
_Quantity = Literal["loss", "gradient", "update"]


class _Number(NamedTuple):
    step: int
    what: _Quantity
    value: Any  # a tensor of one element, on the CPU or on its way there
    arrival: Any  # a CUDA event


class TrainingWatch:
    def __init__(self) -> None:
        self.lines: set[Frame] = set()  # that have led to a backward pass
        self.began_at = self.worked_at = 0.0
        self._torch: Any = None
        self._passes = self._steps = self._passes_at_step = 0
        self._optimizer = 0  # the id of the one whose steps are counted
        self._others: set[int] = set()  # that have stepped since that one did
        self._first_layers: dict[object, list[weakref.ref[Any]]] = {}  # by the calling line
        self._watched: list[weakref.ref[Any]] = []
        self._readings: deque[_Number] = deque()
        self._first: NotFinite | None = None
        self._bad_losses = 0
        self._reported: int | None = None
        self._reports_early = False
        self._offset: int | None = None
        self._collectives: int | None = None  # at the first step
        self._silent_steps = 0
        self._facts = self._told = TrainingFacts()

    def attach(self, torch: Any) -> None:
        backward, self._torch = torch.Tensor.backward, torch

        @functools.wraps(backward)
        def watched_backward(loss: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._is_compiled():
                return backward(loss, *args, **kwargs)
            if torch.overrides.has_torch_function_unary(loss):  # whose handler calls us again
                return backward(loss, *args, **kwargs)
            hooks = self._before_backward(loss, sys._getframe(1))
            try:
                return backward(loss, *args, **kwargs)
            finally:
                for hook in hooks:
                    hook.remove()

        def after_step(optimizer: Any, *_: object) -> None:
            if not (torch.compiler.is_compiling() or self._is_compiled()):
                with log_and_ignore(Exception):
                    self._after_step(optimizer)

        torch.Tensor.backward = watched_backward
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_step)

    def finish(self) -> None:
        self._judge_arrivals()
        if self._silent_steps >= _FEWEST_STEPS:
            self._facts = replace(self._facts, alone="no_collectives")
        self._tell()

    def _is_compiled(self) -> bool:
        """Under `torch.compile` our own frames would be compiled, and in a CUDA graph replayed."""
        torch = self._torch
        find_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", bool)
        autograd = sys.modules.get("torch._dynamo.compiled_autograd")
        return bool(
            find_callback()
            or getattr(autograd, "compiled_autograd_enabled", False)
            or torch._C._len_torch_dispatch_stack()  # a tracer or a counter of operations
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        )

    def _before_backward(self, loss: Any, caller: Any) -> list[Any]:
        with log_and_ignore(Exception):  # the script's own call says what is wrong with it
            self.worked_at = time.time()
            self.began_at = self.began_at or self.worked_at
            self._follow_reports()
            self._passes += 1
            self._tell()
            if not self._steps:
                self._look_for_peers(self._passes)
            if self._facts.not_finite is None and loss.numel() == 1:
                self._read("loss", loss)
                watched = self._first_layer(loss, caller)
                self._watched = [weakref.ref(each) for each in watched]
                read = functools.partial(self._read, "gradient")
                return [each.register_hook(read) for each in watched if each.requires_grad]
        return []

    def _after_step(self, optimizer: Any) -> None:
        if self._passes == self._passes_at_step:  # as for an optimizer that wraps another
            return
        watched = [each for ref in self._watched if (each := ref()) is not None]
        self._watched = []
        if getattr(optimizer, "found_inf", None) is None:  # or a GradScaler may have skipped it
            sums = [total for each in watched if (total := self._sum(each.grad)) is not None]
            self._read("update", sum(sums[1:], sums[0]) if sums else self._torch.zeros(()))
        # Of several that take turns, as for a GAN, only the first counts.
        if id(optimizer) in self._others or not self._steps:
            self._optimizer = id(optimizer)
        self._passes_at_step = self._passes
        if self._optimizer == id(optimizer):
            self._steps, self._others = self._steps + 1, set()
            self._look_for_peers(self._steps)
        else:
            self._others.add(id(optimizer))

    @property
    def _step(self) -> int:
        """The step of the latest backward pass, or of the next where that has been applied."""
        return self._steps or max(0, self._passes - 1)

    def _follow_reports(self) -> None:
        """Learn how the script numbers its steps, from the report since the last backward pass."""
        reporting: Any = sys.modules.get("clustersession.rank.reporting")
        reporter = reporting and reporting.reporter()
        if reporter and reporter.step != self._reported:
            self._reported = reporter.step
            self._reports_early |= self._passes == 0
            self._offset = reporter.step - (self._steps or self._passes) + (not self._reports_early)

    def _first_layer(self, loss: Any, caller: Any) -> list[Any]:
        line = (caller.f_code, caller.f_lasti)
        known = [each() for each in self._first_layers.get(line, [lambda: None])]
        if all(each is not None for each in known):
            return known
        self.lines.update(frame for frame in exceptions.frames_above(caller) if frame.is_users)
        found, seen, nodes = [], set(), deque([loss.grad_fn] if loss.grad_fn else [])
        while nodes:
            node = nodes.popleft()
            leaf: Any = getattr(node, "variable", None)
            if type(leaf) is self._torch.nn.Parameter and leaf.numel() <= _MOST_ELEMENTS:
                found.append(leaf)
            inputs = [each for each, _ in node.next_functions if each and each not in seen]
            seen.update(inputs)
            nodes.extend(dict.fromkeys(inputs))
        self._first_layers[line] = [weakref.ref(each) for each in found[-_WATCHED:]]
        return found[-_WATCHED:]

    def _sum(self, tensor: Any) -> Any:
        torch = self._torch
        if type(tensor) is not torch.Tensor or not (tensor.is_cpu or tensor.is_cuda):
            return None
        if tensor.is_sparse or tensor.is_complex():
            return None
        return tensor.detach().sum(dtype=None if tensor.element_size() > 2 else torch.float32)

    def _read(self, what: _Quantity, tensor: Any) -> None:
        """A GPU is never waited for. Its numbers are looked at once they have arrived."""
        with log_and_ignore(Exception):
            if (value := self._sum(tensor)) is None:
                return
            arrival = None
            if value.is_cuda:
                stream = self._torch.cuda.current_stream(value.device)
                value = value.to("cpu", non_blocking=True)
                arrival = stream.record_event()
            step = self._steps if what == "update" else self._step
            self._readings.append(_Number(step, what, value, arrival))
            if what != "gradient":  # which comes on autograd's thread
                self._judge_arrivals()

    def _judge_arrivals(self) -> None:
        while self._readings and (not (event := self._readings[0].arrival) or event.query()):
            step, what, value, _ = self._readings.popleft()
            self._judge(step, what, value.item())

    def _judge(self, step: int, what: _Quantity, value: float) -> None:
        """A number that a script or a GradScaler keeps from the weights is no fault."""
        is_bad = not math.isfinite(value)
        if is_bad and self._first is None:
            self._first = NotFinite(step, what, str(value), self._offset)
        if what == "loss":
            self._bad_losses = self._bad_losses + 1 if is_bad else 0
        is_applied = what == "update" and (is_bad or self._bad_losses)
        if self._first and not self._facts.not_finite:
            if is_applied or self._bad_losses >= _LASTING:
                first = replace(self._first, step=step) if is_applied else self._first
                self._facts = replace(self._facts, not_finite=first)
                if first.what != "update":  # that waits a step, for its origin to speak first
                    self._tell()
            elif not is_bad and (what == "update" or (what == "loss" and not self._steps)):
                self._first = None

    def _look_for_peers(self, steps: int) -> None:
        if steps.bit_count() != 1 or "TORCHELASTIC_ERROR_FILE" not in os.environ:
            return  # Ray and MPI communicate in their own ways
        if settings.given("WORLD_SIZE") == "1":
            return
        dist, count = self._torch.distributed, flight_recorder.count()
        has_group = dist.is_initialized() and dist.get_world_size() > 1
        if steps == 1:
            self._collectives = count
            return
        is_silent = has_group and self._steps and count is not None and count == self._collectives
        self._silent_steps = steps if is_silent else 0
        silence: Any = "no_collectives" if self._silent_steps >= _LONG_SILENCE else ""
        self._facts = replace(self._facts, alone=silence if has_group else "no_group")
        self._tell()

    def _tell(self) -> None:
        if self._facts is not self._told:
            is_news, self._told = self._facts != self._told, self._facts
            if is_news:
                with log_and_ignore(OSError):
                    channel.tell(rank.Trained(self._facts))


WATCH = TrainingWatch()


def install() -> None:
    hook = "register_optimizer_step_post_hook"  # by then, enough of torch has been imported
    after_import("torch.optim.optimizer", hook, lambda _: WATCH.attach(sys.modules["torch"]))
