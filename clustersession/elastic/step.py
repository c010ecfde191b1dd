"""One try at one step of training."""

import math
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, SupportsFloat

import torch

from clustersession.elastic import batches, checked_collectives
from clustersession.elastic.recovery import RecoveryManager
from clustersession.elastic.schedule import Schedule, derive_seed
from clustersession.model.errors import BadInput
from clustersession.rank.reporting import numbers, reporter


class Step:
    """Use it as `with step:`. If a peer fails before `update`, the block is left, and the loop
    yields the same step again.
    """

    index: int
    """Counted from 0."""
    epoch: int
    rank: int
    world_size: int
    indices: list[int]
    """This rank's samples. Empty where there are more ranks than samples."""
    batch: Any
    """Those samples, collated. Where there are none, another rank's, which count for nothing."""
    committed: bool
    """Whether `update` has taken effect."""

    def __init__(
        self, manager: RecoveryManager, schedule: Schedule, batch: Any, sized: bool
    ) -> None:
        position, seat = manager.state.position, manager.group.seat
        number = position.step - position.start
        self.index, self.rank, self.world_size = position.step, seat.rank, seat.world_size
        self.epoch = schedule.epoch(number) if batch is not None else 0
        self.indices = schedule.share(number, seat.rank, seat.world_size) if sized else []
        self.batch = torch.tensor(self.indices or [0]) if batch is None and sized else batch
        self.committed = False
        self._manager, self._schedule = manager, schedule
        self._share = len(self.indices) if sized else 1
        self._rows = self._share or 1
        self._whole: float = schedule.size(number) if sized else seat.world_size
        self._weights: list[float] = []  # as given to weight(), one for each microbatch
        self._weighed = False  # the present microbatch has been
        self._splitting = False
        self._values: dict[str, Any] = {}
        self._inside = self._updating = self._failed = self._stop = False

    @property
    def seed(self) -> int:
        """A seed for this step that is the same on every rank, at any size."""
        return derive_seed(self._schedule.seed, "step", self.index)

    def __enter__(self) -> "Step":
        if self._inside or self.committed or self._failed:
            raise BadInput(f"Step {self.index} has already been used; take the loop's next one.")
        self._inside = True
        checked_collectives.suspend()  # `update` confirms them all at once
        self._manager.replica.begin_step()
        self._scale(self._share)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        manager, self._inside = self._manager, False
        manager.replica.stopwatch.unhook()
        if self.committed:
            self._send()
        checked_collectives.resume()
        if error is None or self._updating:
            return False
        if not manager.is_lost_peer(error) and (self.committed or not manager.follows_abort(error)):
            return False
        if not self.committed:
            self._failed = True
            manager.replica.roll_back()
        manager.recover_from(error)
        return True

    def microbatches(self, size: int) -> Iterator[Any]:
        """Yield the batch in pieces, along its first dimension.

        Run a backward pass on the mean loss of each. Their gradients add up to those of the whole.

        Args:
            size: The most samples in a piece.
        """
        self._check_open("microbatches")
        if not isinstance(size, int) or size < 1:
            raise BadInput(f"A microbatch's size must be a whole number, 1 or more, not {size!r}.")
        if self.batch is None:
            raise BadInput("There is no batch to split: give steps() a batch_size.")
        if self._weights:
            raise BadInput("Call step.weight() inside the loop over microbatches, once for each.")
        self._splitting = True
        for first in range(0, self._rows, size):
            last = min(first + size, self._rows)
            self._manager.replica.ddp.require_backward_grad_sync = last == self._rows
            self._weighed = False
            self._scale(last - first if self._share else 0)
            yield batches.rows(self.batch, self._rows, slice(first, last))
        self._settle_weights()

    def weight(self, n: SupportsFloat) -> None:
        """Say what the loss is a mean over, where that is not samples.

        Call it on every rank, before the backward pass, and once for each microbatch.

        Args:
            n: How many of those things this rank has, such as its tokens that are not padding.
        """
        self._check_open("weight")
        weight = float(n)
        if not math.isfinite(weight) or weight < 0:
            raise BadInput(f"A weight must be a finite number, 0 or more, not {weight}.")
        if self._weighed or (not self._weights and self._manager.replica.gradients()):
            raise BadInput("Call step.weight() once for each backward pass, and before it.")
        self._weighed = True
        self._weights.append(weight if self._share else 0.0)
        if not self._splitting:
            self._whole = self._total_weight() or self._whole
        self._scale(self._weights[-1])

    def update(self, fn: Callable[[], object] | None = None, clip: float | None = None) -> None:
        """Commit the step: update the model, and clear the gradients. Call it exactly once.

        Args:
            fn: A function to call in place of stepping the optimizer, the scaler and the scheduler.
                It must not communicate.
            clip: Clip the gradients to this norm first.
        """
        self._check_open("update")
        manager, state = self._manager, self._manager.state
        self._await_whole_gradients()
        checked_collectives.resume()
        self._updating = True
        if clip is not None:
            for optimizer in state.optimizers if state.scaler else ():
                state.scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(manager.replica.parameters, clip)
        (fn or self._default_update)()
        manager.replica.clear_gradients()
        state.position.step += 1
        state.position.stopped |= self._stop
        self._updating, self.committed = False, True

    def report(self, **values: SupportsFloat) -> None:
        """Record numbers for the charts and `job.history()`, if this step is committed.

        Args:
            **values: Each name and its number, which may be a tensor of one element.
        """
        self._values.update(numbers(values))
        if self.committed and not self._inside:
            self._send()

    def _await_whole_gradients(self) -> None:
        self._settle_weights()  # update() may come inside the last microbatch
        replica, group = self._manager.replica, self._manager.group
        has_gradients = replica.check_gradients()
        with replica.stopwatch.waiting():
            if has_gradients:
                group.confirm()
            else:
                group.barrier()  # every step has a collective, to keep the ranks in step
        group.check()

    def _settle_weights(self) -> None:
        """Rescale once all weights are known, so that the script clips or logs true gradients."""
        replica, splitting, self._splitting = self._manager.replica, self._splitting, False
        if splitting and self._weights:
            replica.check_gradients()
            total = self._total_weight()
            for gradient in replica.gradients() if total else ():
                gradient.mul_(self._whole / total)

    def _total_weight(self) -> float:
        total = torch.tensor([sum(self._weights)], dtype=torch.float64, device="cpu")
        with self._manager.replica.stopwatch.waiting():
            self._manager.group.add_up(total)
        return total.item()

    def _default_update(self) -> None:
        state = self._manager.state
        if state.scaler:
            state.scaler.step(state.optimizer)
            state.scaler.update()
        else:
            state.optimizer.step()
        if state.scheduler is not None:
            state.scheduler.step()

    def _scale(self, weight: float) -> None:
        # DDP divides the sum by the number of ranks.
        self._manager.replica.scale_gradients(weight * self.world_size / self._whole)

    def _check_open(self, method: str) -> None:
        if self.committed:
            raise BadInput(f"step.{method}() came after this step's one update().")
        if not self._inside:
            raise BadInput(f"step.{method}() belongs inside a `with step:` block.")

    def _send(self) -> None:
        values, self._values = self._values, {}
        if to := reporter():
            to.send(self.index, values if self._share else {})
