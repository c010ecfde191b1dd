"""The loop that scripts write their training in."""

import inspect
import os
import sys
import weakref
from collections.abc import Callable, Generator, Iterator, MutableMapping
from pathlib import Path
from types import FrameType
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from clustersession.elastic import batches
from clustersession.elastic.checkpoints import Checkpoints, Every, Resume
from clustersession.elastic.edits import Outcome, run_edit
from clustersession.elastic.loading import BatchLoader
from clustersession.elastic.recovery import RecoveryManager
from clustersession.elastic.replica import Replica
from clustersession.elastic.schedule import Schedule
from clustersession.elastic.state import TrainingState
from clustersession.elastic.step import Step
from clustersession.elastic.supervision import supervisor
from clustersession.model.checks import whole_number
from clustersession.model.errors import BadInput
from clustersession.model.orders import Edit
from clustersession.rank.reporting import reporter

_LOADER_OPTIONS = (
    *("num_workers", "pin_memory", "prefetch_factor", "persistent_workers", "timeout"),
    *("worker_init_fn", "multiprocessing_context"),
)


class Loop:
    """Trains a model on whichever ranks there are, and makes its process group and DDP wrapper.

    Args:
        model: The bare model, on its device.
        optimizer: The optimizer of the model's parameters. Further ones go in `state`.
        scheduler: A learning-rate scheduler, which `step.update()` steps.
        scaler: A gradient scaler, which `step.update()` steps.
        state: More to carry to new ranks and into checkpoints: objects with a `state_dict`, and
            plain values. Read those through `loop.state`.
        checkpoint: A folder for checkpoints that outlive the job. Without one, the session keeps a
            checkpoint while the job runs.
        checkpoint_every: An integer is steps, and a float or text such as "10m" is time. The
            default is 5 minutes.
        resume: What to do with another job's checkpoint in the folder. "job" raises an error,
            "always" goes on from it, and "never" ignores it.
        ddp: Options for DistributedDataParallel. `gradient_as_bucket_view` is on by default.
    """

    model: DistributedDataParallel
    """Call this in place of the bare model. It stays the same object across attempts."""
    state: MutableMapping[str, Any]

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        scheduler: Any = None,
        scaler: Any = None,
        state: MutableMapping[str, Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: Every | None = None,
        resume: Resume = "job",
        ddp: dict[str, Any] | None = None,
    ) -> None:
        _check_parts(model, optimizer, ddp or {})
        if checkpoint is None and checkpoint_every is not None:
            raise BadInput("checkpoint_every needs a folder to write to: pass checkpoint= too.")
        self.state = {} if state is None else state
        self._state = TrainingState(model, optimizer, scheduler, scaler, self.state)
        replica = Replica(model, ddp or {})
        self.model = replica.ddp
        checkpoints = None
        if checkpoint is not None:
            checkpoints = Checkpoints(
                Path(checkpoint).expanduser().absolute(),
                "5m" if checkpoint_every is None else checkpoint_every,
                resume,
                lambda steps: supervisor().announce(saved=steps),
            )
        self._manager = RecoveryManager(self._state, replica, checkpoints, self._run_edit)
        self._periodic: list[tuple[int, Callable[[], object]]] = []
        self._for_leader: list[Callable[[], object]] = []
        self._leader_calls = 0  # how many of those have run in this process
        self._passes: weakref.WeakSet[Generator[Step, None, None]] = weakref.WeakSet()
        self._step: Step | None = None
        self._caller: FrameType | None = None

    @property
    def rank(self) -> int:
        """This process's rank now. It can change at any step."""
        status = supervisor().status
        return status.rank if status.attempt else int(os.environ.get("RANK", "0"))

    @property
    def world_size(self) -> int:
        """The number of ranks now."""
        return supervisor().status.world_size or int(os.environ.get("WORLD_SIZE", "1"))

    @property
    def steps_done(self) -> int:
        """How many steps have been committed, in all passes of this loop."""
        return self._state.position.step

    def batches(
        self,
        dataset: Any,
        batch_size: int,
        epochs: int = 1,
        seed: int = 0,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **loader_options: Any,
    ) -> Iterator[Step]:
        """Yield a `Step` for each batch of a dataset.

        Args:
            dataset: A map-style dataset, which is the same on every rank.
            batch_size: The number of samples in a step, on all ranks together.
            epochs: How often to go through the dataset.
            seed: The seed for the order of the samples, and for random draws while they are loaded.
            shuffle: Whether each epoch has an order of its own.
            drop_last: Whether to leave out an epoch's last batch if it is not full.
            collate_fn: Makes this rank's share into a batch, as for a DataLoader.
            **loader_options: The DataLoader's options for workers and pinning, such as
                `num_workers`.
        """
        if isinstance(dataset, IterableDataset | DataLoader) or not hasattr(dataset, "__len__"):
            raise BadInput(f"batches() needs a map-style dataset, not a {type(dataset).__name__}.")
        if unknown := loader_options.keys() - set(_LOADER_OPTIONS):
            raise BadInput(f"batches() has no option {min(unknown)!r}; the loop draws the batches.")
        schedule = Schedule(
            len(dataset),
            whole_number(batch_size, "batch_size", 1),
            whole_number(seed, "seed", 0),
            bool(shuffle),
            bool(drop_last),
        )
        if schedule.steps_per_epoch == 0:
            raise BadInput(f"A dataset of {len(dataset)} samples gives no batch of {batch_size}.")
        steps = whole_number(epochs, "epochs", 0) * schedule.steps_per_epoch
        loader = BatchLoader(dataset, schedule, steps, collate_fn, loader_options)
        return self._begin(self._run(schedule, steps, loader, True, sys._getframe(1)))

    def steps(self, n: int, batch_size: int | None = None, seed: int = 0) -> Iterator[Step]:
        """Yield steps without a dataset.

        Args:
            n: The number of steps.
            batch_size: With one, `step.indices` is this rank's part of `range(batch_size)`. Without
                one, all ranks weigh the same.
            seed: What `step.seed` is derived from.
        """
        size = 1 if batch_size is None else whole_number(batch_size, "batch_size", 1)
        schedule = Schedule(size, size, whole_number(seed, "seed", 0))
        steps = whole_number(n, "The number of steps", 0)
        return self._begin(
            self._run(schedule, steps, None, batch_size is not None, sys._getframe(1))
        )

    def every(self, n: int, fn: Callable[[], object]) -> None:
        """Call a function on every rank at regular steps, such as to evaluate.

        Args:
            n: Call it after each n-th step.
            fn: It takes no arguments, and may communicate. It is called again if a rank was lost
                before all had finished it.
        """
        self._periodic.append(
            (whole_number(n, "every()'s number of steps", 1), _without_arguments(fn, "every"))
        )

    def on_leader(self, fn: Callable[[], object]) -> None:
        """Call a function once in any process that is, or becomes, rank 0.

        Args:
            fn: It takes no arguments, and must not communicate.
        """
        self._for_leader.append(_without_arguments(fn, "on_leader"))

    def stop(self) -> None:
        """End the loop on all ranks after this step. One rank's call is enough."""
        if self._step and not self._step.committed:
            self._step._stop = True
        else:
            self._state.position.stopped = True

    def _begin(self, steps: Generator[Step, None, None]) -> Iterator[Step]:
        self._passes.add(steps)
        return steps

    def _retire(self) -> None:
        for steps in list(self._passes):  # a variable, such as a progress bar, may still hold one
            if inspect.getgeneratorstate(steps) == inspect.GEN_SUSPENDED:
                steps.close()
        self._manager.retire()

    def _run(
        self,
        schedule: Schedule,
        steps: int,
        loader: BatchLoader | None,
        sized: bool,
        caller: FrameType,
    ) -> Generator[Step, None, None]:
        if self._caller is not None:
            raise BadInput("This loop is already running; finish one pass before the next.")
        manager = self._manager
        manager.enter({f"the {name}": str(value) for name, value in vars(schedule).items()})
        supervisor().on_job_end.add(self._retire)
        self._caller = caller
        guards = [
            o.register_step_pre_hook(self._refuse_direct_step) for o in self._state.optimizers
        ]
        try:
            while self._reach_step(steps):
                position, seat = self._state.position, manager.group.seat
                manager.replica.stopwatch.begin()
                batch = loader and loader.batch(
                    position.step - position.start, seat.rank, seat.world_size
                )
                if manager.replica.device.type != "cpu":
                    batch = batches.to_device(batch, manager.replica.device)
                self._step = step = Step(manager, schedule, batch, sized)
                manager.replica.stopwatch.loaded(manager.replica.parameters)
                yield step
                self._step = None
                if step.committed and (to := reporter()):
                    to.split = manager.replica.stopwatch.end()
                if not step.committed and not step._failed:
                    raise BadInput(
                        f"Step {step.index} ended without step.update(), inside `with step:`. "
                        "To skip a batch, call step.update(lambda: None)."
                    )
        finally:
            self._step = self._caller = None
            manager.replica.stopwatch.unhook()
            for guard in guards:
                guard.remove()
            if loader:
                loader.close()
            manager.leave_pass()

    def _reach_step(self, steps: int) -> bool:
        """Get through all that lies between two steps. Returns False at the agreed end."""
        manager = self._manager
        while True:
            try:
                if not manager.joined:
                    if not manager.join():
                        return False
                    supervisor().announce(total_steps=self._state.position.start + steps)
                self._run_for_leader()
                self._run_periodic()
                manager.save_if_due()
                manager.at_boundary()
                if manager.joined:
                    position = self._state.position
                    if not position.stopped and position.step - position.start < steps:
                        manager.replica.follow_freezing()
                        return True
                    manager.finish()
                    return False
            except Exception as error:
                if not manager.is_lost_peer(error):
                    raise
                manager.recover_from(error)

    def _run_for_leader(self) -> None:
        while self._leader_calls < len(self._for_leader) and self._manager.group.seat.rank == 0:
            self._leader_calls += 1
            self._for_leader[self._leader_calls - 1]()

    def _run_periodic(self) -> None:
        position, replica = self._state.position, self._manager.replica
        if position.evaluated == position.step:
            return
        if due := [fn for n, fn in self._periodic if position.step % n == 0]:
            modes = [(module, module.training) for module in self.model.modules()]
            position.unsure = True
            try:
                for fn in due:
                    fn()
                self._manager.group.confirm()
            finally:  # a function that is cut short would leave the model in eval mode
                for module, training in modes:
                    module.training = training
                replica.clear_gradients()
            position.unsure = False
        position.evaluated = position.step

    def _run_edit(self, edit: Edit) -> Outcome:
        assert self._caller is not None
        names = {n: getattr(self._state, n) for n in ("model", "optimizer", "scheduler", "scaler")}
        names.update(loop=self, rank=self.rank, world_size=self.world_size)
        return run_edit(edit, self._caller, names, self._manager.is_lost_peer)

    def _refuse_direct_step(self, *_: object) -> None:
        if self._step is None or not self._step._updating:
            raise BadInput(
                "Call step.update() in place of optimizer.step(), so that the update happens "
                "exactly once on every rank. For an update of your own, use step.update(fn)."
            )


def _check_parts(model: object, optimizer: object, options: dict[str, Any]) -> None:
    if isinstance(model, DistributedDataParallel) or not isinstance(model, nn.Module):
        raise BadInput(f"Loop needs the bare model, which it wraps, not a {type(model).__name__}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise BadInput("The model has no parameter to train.")
    if not isinstance(optimizer, Optimizer):
        raise BadInput(
            f"Loop needs one optimizer, not a {type(optimizer).__name__}; more go in state={{...}}."
        )
    own = set(model.parameters())
    if any(p not in own for group in optimizer.param_groups for p in group["params"]):
        raise BadInput(
            "The optimizer has a parameter that is not the model's, and would not be kept equal on "
            "all ranks. Put it in the model, with nn.ModuleDict if need be."
        )
    known = inspect.signature(DistributedDataParallel).parameters.keys()
    if refused := options.keys() - (
        known - {"module", "process_group", "device_mesh", "init_sync"}
    ):
        raise BadInput(f"{min(refused)!r} is not an option of DDP that the loop can pass on.")


def _without_arguments(fn: Callable[[], object], method: str) -> Callable[[], object]:
    try:
        inspect.signature(fn).bind()
    except TypeError:
        raise BadInput(
            f"{method}() needs a function that takes no arguments; loop.steps_done has the step."
        ) from None
    except ValueError:  # a builtin, which has no signature
        pass
    return fn
