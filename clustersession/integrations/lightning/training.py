"""Lightning's fit loop, as steps and stages. Its own loops and hooks do the work in each."""

import contextlib
import os
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch

from clustersession.elastic import Step, torch_private
from clustersession.elastic.supervision import check_group
from clustersession.integrations import attributes, job, peers, randomness
from clustersession.integrations.attributes import AttributeOwner, SavedAttributes
from clustersession.integrations.lightning import data, evaluation, logs, rank_info, sharding, state
from clustersession.integrations.lightning.outputs import Outputs
from clustersession.integrations.lightning.support import check_trainer
from clustersession.integrations.logical_ranks import LogicalBatch
from clustersession.integrations.patching import do_nothing, replaced
from clustersession.integrations.script_state import AttributeOwners
from clustersession.integrations.training import Training, TrainingStage
from clustersession.model.errors import BadInput, CheckpointError

SKIPS_RESUME = "_clustersession_skips_resume"


class _MirroredBatch(NamedTuple):
    """The mirrored logical rank's, with what its training step returned."""

    batch: Any
    outputs: Any
    ends_epoch: bool = False


def fit(package: ModuleType, original: Callable[[Any], None], fit_loop: Any) -> None:
    trainer = fit_loop.trainer
    if job.is_wanted() and job.is_supported(lambda: check_trainer(package, trainer)):
        random_state, has_drawn = randomness.capture(), fit_loop._combined_loader is not None
        fit_loop.setup_data()
        if fit_loop.skip:
            return
        training = FitTraining(package, trainer, random_state)
        if job.is_supported(lambda: training.check(has_drawn)):
            training.fit_to_end()
            return
    original(fit_loop)


class FitTraining(Training):
    def __init__(self, package: ModuleType, trainer: Any, random_state: bytes) -> None:
        seed = int(os.environ.get("PL_GLOBAL_SEED", torch.initial_seed()))
        super().__init__(seed, ["begin_epoch"], random_state)
        self._package, self._trainer, self._module = package, trainer, trainer.lightning_module
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._hooks = sys.modules[f"{package.__name__}.trainer.call"]
        self._awaits_state = vars(trainer).get(SKIPS_RESUME, False)
        self._metrics = {
            n: AttributeOwner(m) for n, m in self._module.named_modules() if evaluation.is_metric(m)
        }
        self._own_metrics = SavedAttributes(self._metrics)
        self._metrics_at: dict[tuple[int, int], SavedAttributes] = {}  # by a snapshot's position
        self._last: _MirroredBatch | None = None
        self._has_loaded = False
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._loader = self._fit._combined_loader
        may_swap = state.may_swap_weights(package, trainer)
        self.stages = {
            "begin_epoch": TrainingStage(self._begin_epoch, is_leaders=True),
            "end_batch": TrainingStage(self._end_update),
            "validate": TrainingStage(self._finish_batch, is_long=True, is_thorough=may_swap),
            "end_epoch": TrainingStage(self._end_epoch, is_long=True, is_thorough=may_swap),
            "finish": TrainingStage(self._finish, is_long=True),
        }

    def check(self, has_drawn: bool) -> None:
        trainer, progress, validation = self._trainer, self.progress, self._epoch.val_loop
        self.source = data.training_source(self._fit, self.size, progress.seed, has_drawn)
        if trainer.enable_validation:
            with replaced(trainer.state, stage=type(trainer.state.stage).VALIDATING):
                validation.setup_data()
            data.evaluation_sources(validation, self.size, None)
        self.check_stream()

    def fit_to_end(self) -> None:
        trainer, strategy, progress = self._trainer, self._trainer.strategy, self.progress
        self._fit.reset()
        self._fit.on_run_start()
        self._loader._iterator.reset()  # which ends the workers of Lightning's own first pass
        self._epoch.val_loop._results.clear()  # the sanity check's refer to the strategy as it was
        trainer._signal_connector.teardown()  # its handler of SIGTERM communicates
        progress.epoch = progress.first_epoch = self._sampler_epoch
        ddp = getattr(strategy, "_ddp_kwargs", {"find_unused_parameters": True})
        options = None if sharding.is_asked_for(trainer) else dict(ddp)
        if strategy.model is not self._module:
            torch_private.release(strategy.model)
        optimizer, schedulers = (
            trainer.optimizers[0],
            [c.scheduler for c in trainer.lr_scheduler_configs],
        )
        parts = {f"scheduler{index or ''}": each for index, each in enumerate(schedulers)}
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.prepare(self._module, optimizer, options, scaler=scaler, **parts)
        self.ranks.accumulators = self._metrics
        self._outputs = Outputs(trainer, self.size, self.loop)
        connector, total = trainer._logger_connector, trainer.estimated_stepping_batches
        self._log_metrics = connector.log_metrics
        strategy.model = self.loop.model
        clipping = {"clip_grad_by_norm": self._clip_shards}
        try:
            with (
                self._outputs.in_place(),
                replaced(trainer.precision_plugin, **clipping if self.loop.is_sharded else {}),
                replaced(connector, log_metrics=self._log),
                replaced(self._epoch, _get_monitor_value=self._monitored),
            ):
                self.run(
                    trainer.global_step,
                    int(total) if 0 < total < float("inf") else None,
                    [trainer, trainer.datamodule, *trainer.callbacks, *trainer.loggers],
                )
        finally:
            strategy.model = self._module
            for results in (self._epoch._results, self._epoch.val_loop._results):
                results.clear()  # they refer to methods of the strategy that were ours

    def describe(self) -> dict[str, object]:
        return {"batch size": self._loader.flattened[0].batch_size if self._is_fixed else None}

    @property
    def _sampler_epoch(self) -> int:
        """After some resumes, Lightning's is one ahead of `current_epoch`."""
        return int(self._fit.epoch_progress.current.processed)

    @property
    def _is_fixed(self) -> bool:
        return not self._trainer.reload_dataloaders_every_n_epochs

    def find_owners(self) -> AttributeOwners:
        return state.find_owners(self._package, self._trainer, self._loader.flattened[0])

    def remember(self) -> Callable[[], None]:
        module, outputs = self._module, self._outputs
        collections = [logs.remember(loop._results) for loop in (self._epoch, self._epoch.val_loop)]
        metrics, rows, forward = (
            SavedAttributes(self._metrics),
            len(outputs.rows),
            vars(module).get("forward"),
        )

        self._own_metrics = metrics

        def roll_back() -> None:
            for collection in collections:
                collection()
            metrics.restore()
            del outputs.rows[rows:]
            vars(module).pop("forward", None)  # Lightning replaces it on the way through DDP
            if forward:
                module.forward = forward

        return roll_back

    def export_more(self) -> Any:
        outputs, is_unfinished = self._outputs, "end_batch" in self.progress.todo
        loop, position = self.loop, (self.loop.position.step, self.loop.position.stage)
        if loop.is_sharded:
            kept = {at: it for at, it in self._metrics_at.items() if at[0] >= loop.earliest_step}
            self._metrics_at = {**kept, position: SavedAttributes(self._metrics)}
        return {
            "position": position,
            "results": logs.export(self._epoch._results),
            "rows": (outputs.rows, outputs.files, outputs.written, outputs.versions()),
            "states": {
                name: each.state_dict()
                for name, each in state.stateful_parts(self._package, self._trainer).items()
            },
            "outputs": self._last.outputs if is_unfinished and self._last else None,
        }

    def load_more(self, content: Any) -> None:
        outputs, self._awaits_state = self._outputs, False
        # The ranks' counts are added up, so none may be a copy.
        self._metrics_at.get(content["position"], self._own_metrics).restore_all()
        logs.load(self._epoch._results, self._module, content["results"])
        outputs.rows, outputs.files, outputs.written, versions = content["rows"]
        outputs.adopt_versions(versions)
        for name, each in state.stateful_parts(self._package, self._trainer).items():
            if content["states"][name]:
                each.load_state_dict(content["states"][name])
            if isinstance(each, self._package.callbacks.Timer):  # it adds the time since its start
                each._start_time[self._trainer.state.stage] = time.monotonic()
        self._last, self._gradients = _MirroredBatch(None, content["outputs"]), []
        self._has_loaded = True

    def show_rank(self) -> None:
        if self._awaits_state:
            raise CheckpointError(
                "The ranks that held the state were lost before they passed it on."
            )
        rank_info.show_rank(self.rank)
        if self.loop.is_sharded:
            sharding.show_mesh(self._trainer)

    def after_joining(self) -> None:
        trainer, is_in_epoch = self._trainer, self.progress.results.get("is_in_epoch")
        if is_in_epoch and not self._is_fixed and "end_epoch" not in self.progress.todo:
            self._follow_reloading()
        bar, is_new_leader = trainer.progress_bar_callback, self.rank == 0 and not self.has_led
        if bar and is_new_leader:
            bar.enable()
            bar.on_train_start(trainer, self._module)
            if is_in_epoch:
                bar.on_train_epoch_start(trainer, self._module)
        has_resumed, self._has_loaded = self._has_loaded, False
        self._outputs.settle(self.rank == 0 and (is_new_leader or has_resumed))

    def begin_again(self, callback: Any) -> None:
        callback.setup(self._trainer, self._module, "fit")
        callback.on_fit_start(self._trainer, self._module)
        callback.on_train_start(self._trainer, self._module)

    def after_stage(self) -> None:
        outputs = self._outputs
        check_group()
        if outputs.is_due:
            outputs.deliver()
        if outputs.has_saved:
            outputs.has_saved = False
            self.save_beside_framework()

    def plan(self) -> None:
        epoch, todo = self._epoch, self.progress.todo
        if epoch.done:
            todo.append("end_epoch")
        elif epoch.restarting and self._resumes_before_validation():
            todo.append("validate")
        elif not self.rounds_available(1):
            todo.append("end_epoch")

    def train(self, step: Step) -> None:
        """Lightning's batches up to the next update. Each is a round of all logical ranks."""
        epoch = self._epoch
        losses: list[float] = []
        epoch.val_loop.restarting = False
        while True:
            last, loss = self._run_round(len(losses))
            losses.append(loss)
            if not (last.ends_epoch or epoch._should_accumulate()):
                break
            self._step_schedulers()
            if not last.ends_epoch:
                self._end_batch(last)
                self._finish_batch_within_step()
            if last.ends_epoch or epoch.done:
                self.loop.replica.clear_gradients()
                step.update(do_nothing)
                self.progress.todo.append("end_epoch")
                return
        self.before_update()
        rate = self._trainer.optimizers[0].param_groups[0].get("lr")
        step.update(lambda: self._update(last))
        self._last = last
        self.progress.todo.append("end_batch")
        self.report(epoch._batches_that_stepped, {"loss": sum(losses), "learning_rate": rate})

    def _run_round(self, within_step: int) -> tuple[_MirroredBatch, float]:
        """Returns the mean loss too, as Lightning has divided it for accumulation."""
        trainer, counter, progress = self._trainer, self._epoch.batch_progress, self.progress
        is_last = counter.current.ready + 1 >= trainer.num_training_batches
        counter.is_last_batch = is_last or self.rounds_available(2) < 2
        work = self.ranks.share(progress.round, 1, may_split=False)
        batches = self.load(work, 1, may_split=False)
        if not within_step:
            self.note_data_loaded()
        counter.increment_ready()
        shared = {}
        for number, (microbatch, batch) in enumerate(zip(work, batches, strict=True)):
            calls: list[logs.LogCall] = []
            is_synced = microbatch.is_mirrored and not self._epoch._should_accumulate()
            with self.running(microbatch, is_synced, within_step), self._as(microbatch, calls):
                last = self._run_batch(batch, microbatch.is_mirrored, is_first=number == 0)
            if microbatch.counts:
                shared[microbatch.place.rank] = (calls, last.outputs)
        plain = {
            rank: (logs.as_plain(calls), float(outputs["loss"]) if outputs else 0.0)
            for rank, (calls, outputs) in shared.items()
        }
        everyones = {rank: each for part in self.exchange(plain) for rank, each in part.items()}
        ordered = [everyones[rank] for rank in range(self.size)]
        logs.replay(self._epoch._results, self._module, [calls for calls, _ in ordered])
        progress.round += 1
        return last, sum(loss for _, loss in ordered) / self.size

    @contextlib.contextmanager
    def _as(self, microbatch: LogicalBatch, calls: list[logs.LogCall]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(logs.recording(self._epoch._results, calls))
            stack.enter_context(
                replaced(self._outputs, is_in_batch=True, is_muted=not microbatch.is_mirrored)
            )
            if microbatch.place.rank != self.rank:
                # Logical rank 0 may print or write, which only the process of that rank may do.
                stack.enter_context(
                    rank_info.as_logical_rank(microbatch.place.rank or int(self.rank > 0))
                )
            if not microbatch.is_mirrored:
                # Rich's thread looks for its bar there, and a bar does nothing within a batch.
                bar, callbacks = self._trainer.progress_bar_callback, self._trainer.callbacks
                own = [c for c in callbacks if c is bar or attributes.is_scripts_own(type(c))]
                stack.enter_context(replaced(self._trainer, callbacks=own))
                # Its hook expects the gradients of all ranks, which only the last batch completes.
                stack.enter_context(
                    replaced(self._trainer.precision_plugin, post_backward=lambda loss, _: loss)
                )
            yield

    def _run_batch(self, batch: Any, is_mirrored: bool, is_first: bool) -> _MirroredBatch:
        trainer, hooks, epoch = self._trainer, self._hooks, self._epoch
        batch = trainer.precision_plugin.convert_input(batch)
        batch = self._module._on_before_batch_transfer(batch, dataloader_idx=0)
        batch = hooks._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)
        if is_first:
            trainer._logger_connector.on_batch_start(batch)
        epoch._results.batch, index = batch, epoch.batch_idx
        if batch is None:
            raise BadInput(
                "The DataLoader gave None for a batch. Pass elastic=False to allow that."
            )
        hooks._call_callback_hooks(trainer, "on_train_batch_start", batch, index)
        response = hooks._call_lightning_module_hook(trainer, "on_train_batch_start", batch, index)
        if response == -1:
            epoch.batch_progress.is_last_batch = True
            return _MirroredBatch(batch, None, ends_epoch=True)
        if is_mirrored:
            epoch.batch_progress.increment_started()
        arguments = epoch._build_kwargs(OrderedDict(), batch, index)
        closure = epoch.automatic_optimization._make_closure(
            arguments, trainer.optimizers[0], index
        )
        closure._zero_grad_fn = None  # the loop clears them, and `_update` calls the hook
        with trainer.profiler.profile("run_training_batch"):
            closure()
        result = closure.consume_result()
        return _MirroredBatch(batch, {} if result.loss is None else result.asdict())

    def _update(self, last: _MirroredBatch) -> None:
        losses = [last.outputs.get("loss")]

        def closure() -> Any:
            if not losses:
                raise BadInput(
                    "The optimizer runs each step more than once, which cannot be carried through "
                    "a kill. Pass elastic=False to run this as an ordinary script."
                )
            return losses.pop()

        with replaced(self._outputs, tolerates_loss=True):
            optimizing = self._epoch.automatic_optimization
            optimizing._on_before_zero_grad(self._trainer.optimizers[0])
            optimizing.optim_progress.optimizer.zero_grad.increment_completed()
            optimizing._optimizer_step(self._epoch.batch_idx, closure)
        self._step_schedulers()
        self._gradients = [(p, p.grad) for p in self.loop.replica.parameters if p.grad is not None]

    def _clip_shards(self, optimizer: Any, clip_val: float) -> None:
        self.loop.clip_shards(self._trainer.precision_plugin.main_params(optimizer), clip_val)

    def _step_schedulers(self) -> None:
        epoch = self._epoch
        epoch.batch_progress.increment_processed()
        epoch.update_lr_schedulers("step", update_plateau_schedulers=False)
        if epoch._num_ready_batches_reached():
            epoch.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _end_update(self) -> None:
        epoch, gradients, self._gradients = self._epoch, self._gradients, []
        assert self._last is not None
        if self._last.batch is None:  # another process did that step
            self._last = self._last._replace(batch=self._reload_last_batch())
        try:
            for parameter, gradient in gradients:  # hooks may look at them
                parameter.grad = gradient
            with replaced(self._outputs, tolerates_loss=True):
                self._end_batch(self._last)
        finally:
            self.loop.replica.clear_gradients()
        metrics = self._trainer._logger_connector.metrics
        self.report(epoch._batches_that_stepped, {**metrics["pbar"], **metrics["log"]})
        if epoch._should_check_val_fx(self._fit._data_fetcher):
            self.progress.todo.append("validate")
        else:
            self._finish_batch()

    def _reload_last_batch(self) -> Any:
        [batch] = self.load(self.ranks.share(self.progress.round - 1, 1, False)[-1:], 1, False)
        return self._trainer.strategy.batch_to_device(
            self._trainer.precision_plugin.convert_input(batch)
        )

    def _end_batch(self, last: _MirroredBatch) -> None:
        trainer, hooks, connector = self._trainer, self._hooks, self._trainer._logger_connector
        arguments = ("on_train_batch_end", last.outputs, last.batch, self._epoch.batch_idx)
        self._epoch._results.batch = last.batch
        hooks._call_callback_hooks(trainer, *arguments)
        hooks._call_lightning_module_hook(trainer, *arguments)
        connector.on_batch_end()
        self._epoch.batch_progress.increment_completed()
        connector.update_train_step_metrics()

    def _finish_batch_within_step(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._epoch._should_check_val_fx(self._fit._data_fetcher):
                stack.enter_context(self.rolled_back(thorough=self.stages["validate"].is_thorough))
                stack.enter_context(self.ranks.with_rank_zeros_buffers())
            self._finish_batch()

    def _finish_batch(self) -> None:
        """This validates, if that is due."""
        if self._epoch._should_check_val_fx(self._fit._data_fetcher):
            self.progress.loaders_begun += len(self._trainer.num_val_batches)
        self._epoch.on_advance_end(self._fit._data_fetcher)
        self._epoch.on_iteration_done()

    def _resumes_before_validation(self) -> bool:
        """Where a checkpoint of Lightning's own is from a batch that validation follows."""
        epoch = self._epoch
        if not epoch._should_check_val_fx(self._fit._data_fetcher):
            return False
        if epoch.val_loop.restarted_mid_evaluation:
            return True
        if epoch.restarted_on_last:
            epoch._skip_next_val = True
            return True
        epoch.val_loop.increment_progress_to_evaluation_end()
        return False

    def _begin_epoch(self) -> None:
        if self._fit.done:
            self.progress.todo.append("finish")
            return
        self.begin_epoch(self._sampler_epoch)
        self._follow_reloading()
        self._fit.on_advance_start()
        self._epoch.reset()
        self.progress.results["is_in_epoch"] = True
        self.refresh_owners()

    def _follow_reloading(self) -> None:
        self._fit.setup_data()
        if self._fit._combined_loader is not self._loader:
            self._loader = self._fit._combined_loader
            self._loader._iterator.reset()
            self.replace_source(
                data.training_source(self._fit, self.size, self.progress.seed, False)
            )

    def _end_epoch(self) -> None:
        self._epoch.on_iteration_done()
        self._fit.on_advance_end()
        self._fit.on_iteration_done()
        self.progress.results["is_in_epoch"] = False
        self.progress.todo.append("begin_epoch")

    def _finish(self) -> None:
        self._trainer.strategy.barrier()
        check_group()  # so that a rank 0 is there to run its hooks
        self._fit._restarting = False
        self._fit.on_run_end()
        self.progress.is_over = self._outputs.is_due = True

    def _log(self, metrics: dict[str, Any], step: int | None = None) -> None:
        self._log_metrics(metrics, step)
        if step is None and metrics:
            self.report(self._epoch._batches_that_stepped, metrics)
        self._outputs.is_due |= bool(self._trainer.loggers)

    def _monitored(self, key: str) -> Any:
        """Rank 0's value, so that a plateau scheduler stays the same on all ranks."""
        value = self._trainer.callback_metrics.get(key)
        return peers.gather(attributes.mapped(value, attributes.on_host))[0]
