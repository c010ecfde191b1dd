"""Trainer's loop, as steps and stages. Its own methods and callbacks do the work in each."""

import contextlib
import functools
import itertools
import math
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.trainer_utils import TrainOutput

from clustersession.elastic import Step
from clustersession.integrations import attributes, job, peers, randomness
from clustersession.integrations.batch_sources import BatchPlace
from clustersession.integrations.logical_ranks import LogicalBatch
from clustersession.integrations.patching import do_nothing, replaced
from clustersession.integrations.script_state import AttributeOwners
from clustersession.integrations.training import Training, TrainingStage, numbers_in
from clustersession.integrations.transformers import data, rank_info, sft, tokens
from clustersession.integrations.transformers.best_model import BestModel
from clustersession.integrations.transformers.state import RUNNING, find_owners, may_swap_weights
from clustersession.integrations.transformers.support import check_for_fsdp
from clustersession.model.errors import CheckpointError
from clustersession.rank.reporting import reporter

_DDP_OPTIONS = ("find_unused_parameters", "bucket_cap_mb")
_REPORTING = ["log", "evaluate", "save"]


class _Result(NamedTuple):
    """Of one microbatch."""

    loss: float
    operations: float
    tokens: int
    metrics: sft.BatchMetrics | None
    rows: list[dict[str, Any]]  # that the step has passed to `log`


def train(
    original: Callable[..., Any],
    trainer: Any,
    resume_from_checkpoint: Any = None,
    *args: Any,
    **keywords: Any,
) -> Any:
    # The checkpoint may be half written by now, or on another node.
    has_other_source = job.is_late() if trainer.is_fsdp_enabled else job.joins_others()
    skips_resume = bool(resume_from_checkpoint) and has_other_source
    native = trainer._inner_training_loop

    def inner_training_loop(batch_size: int | None = None, **options: Any) -> Any:
        training = TrainerTraining(trainer, skips_resume, options["ignore_keys_for_eval"])
        if not job.is_supported(training.check):
            return native(batch_size, **options)
        with replaced(trainer, store_flos=do_nothing, **{RUNNING: training}):
            return training.train_to_end(options["resume_from_checkpoint"])

    with replaced(trainer, _inner_training_loop=inner_training_loop):
        return original(
            trainer, None if skips_resume else resume_from_checkpoint, *args, **keywords
        )


def log(
    original: Callable[..., None], trainer: Any, logs: Any, *args: Any, **keywords: Any
) -> None:
    original(trainer, logs, *args, **keywords)
    if training := vars(trainer).get(RUNNING):
        training.report(trainer.state.global_step, logs)
    elif job.first_size() and not job.is_alone() and (to := reporter()):
        to.send(trainer.state.global_step, numbers_in(logs))


def note_loader_begun(trainer: Any) -> None:
    if training := vars(trainer).get(RUNNING):
        training.progress.loaders_begun += 1


class TrainerTraining(Training):
    def __init__(self, trainer: Any, skips_resume: bool, ignored_keys: list[str] | None) -> None:
        first = (
            ["evaluate_at_start", "begin_epoch"] if trainer.args.eval_on_start else ["begin_epoch"]
        )
        super().__init__(trainer.args.seed, first, randomness.capture())
        self._trainer, self._args, self._ignored_keys = trainer, trainer.args, ignored_keys
        self._awaits_state, self._best = skips_resume, BestModel(trainer)
        self._start_time = time.time()
        self.most_ranks *= trainer.args.gradient_accumulation_steps
        swaps_weights = may_swap_weights(trainer)
        evaluating = functools.partial(
            TrainingStage, is_leaders=True, is_long=True, is_thorough=swaps_weights
        )
        self.stages = {
            "evaluate_at_start": evaluating(lambda: self._run_evaluation(skip_scheduler=True)),
            "begin_epoch": TrainingStage(self._begin_epoch, is_leaders=True),
            "end_step": TrainingStage(lambda: self._end("on_step_end")),
            "end_epoch": TrainingStage(self._end_epoch),
            "log": TrainingStage(self._log, is_leaders=True),
            "evaluate": evaluating(self._evaluate),
            "save": TrainingStage(self._save, is_leaders=True, is_long=True, saves=True),
            "finish": TrainingStage(self._finish, is_leaders=True, is_long=True),
        }

    def check(self) -> None:
        trainer = self._trainer
        trainer.accelerator.free_memory()
        with rank_info.showing(
            num_processes=self.size, process_index=job.scripts_rank() % self.size
        ):
            self._loader = trainer.get_train_dataloader()
            (
                self._epochs,
                self._steps_per_epoch,
                _,
                self._samples,
                _,
                self._rounds_per_epoch,
                self._max_steps,
            ) = trainer.set_initial_training_values(self._args, self._loader)
        self.source = data.source_for(self._loader, self.size, self.progress.seed)
        self.check_stream()
        if (
            trainer.is_fsdp_enabled
        ):  # first, since it puts back the weights that the optimizer needs
            check_for_fsdp(trainer)
        trainer.create_optimizer()
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        job.check_training(trainer.model, optimizer, trainer.is_fsdp_enabled)

    def train_to_end(self, checkpoint: str | None) -> Any:
        trainer, progress = self._trainer, self.progress
        if not self.has_led and self._args.process_index == 0:
            rank_info.show(process_index=1)  # the only rank of a first size of one is not this one
        epoch, rounds = trainer._init_training_state(
            self._max_steps, self._steps_per_epoch, self._epochs, checkpoint, None
        )
        progress.epoch = progress.first_epoch = epoch
        progress.results.update(next_epoch=epoch, resumed_rounds=rounds)
        model = self._prepare_model(checkpoint)
        state = trainer.state
        trainer._tr_loss = torch.tensor(0.0, device=self._args.device)
        trainer._total_loss_scalar = 0.0
        trainer._globalstep_last_logged = trainer._initial_global_step = state.global_step
        trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen
        model.zero_grad()
        self._call("on_train_begin")
        optimizer, handler = trainer.optimizer.optimizer, trainer.accelerator.ddp_handler
        options = {name: getattr(handler, name) for name in _DDP_OPTIONS}
        parts = {"scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        self.prepare(model, optimizer, None if trainer.is_fsdp_enabled else options, **parts)
        trainer.model_wrapped = self.loop.model
        clipping = {"clip_grad_norm_": self._clip_shards} if self.loop.is_sharded else {}
        try:
            with replaced(trainer.accelerator, **clipping):
                self.run(
                    state.global_step,
                    self._max_steps,
                    [trainer, trainer.optimizer, trainer.accelerator, state, self._args],
                )
        finally:
            trainer.model_wrapped, trainer.is_in_train = trainer.model, False
        if not progress.is_over:
            rank_info.show_process(1, self.size)
        return TrainOutput(*progress.results.get("output", (self._max_steps, math.nan, {})))

    def describe(self) -> dict[str, object]:
        return {
            "per_device_train_batch_size": self._args.per_device_train_batch_size,
            "gradient_accumulation_steps": self._args.gradient_accumulation_steps,
            "number of batches in an epoch": self._rounds_per_epoch,
            "number of steps": self._max_steps,
        }

    def find_owners(self) -> AttributeOwners:
        return find_owners(self._trainer)

    def show_rank(self) -> None:
        if self._awaits_state:
            raise CheckpointError(
                "The ranks that held the state were lost before they passed it on."
            )
        rank_info.show_process(self.rank, self.world_size)
        self._trainer.state.is_world_process_zero = self.rank == 0

    def after_joining(self) -> None:
        if self.rank == 0 and not self.has_led:
            for callback in self._trainer.callback_handler.callbacks:
                if getattr(callback, "_initialized", False):  # a logger, which opened nothing here
                    callback._initialized = False
                    self.begin_again(callback)

    def begin_again(self, callback: Any) -> None:
        trainer = self._trainer
        with replaced(trainer.callback_handler, callbacks=[callback]):
            trainer.callback_handler.call_event(
                "on_train_begin", self._args, trainer.state, trainer.control
            )

    def export_more(self) -> Any:
        return self._best.weights

    def load_more(self, content: Any) -> None:
        self._best.weights, self._awaits_state = content, False

    def plan(self) -> None:
        control = self._trainer.control
        if control.should_epoch_stop or control.should_training_stop or not self._next_rounds():
            self.progress.todo.append("end_epoch")

    def train(self, step: Step) -> None:
        trainer, progress = self._trainer, self.progress
        rounds = self._rounds
        work = self.ranks.share(progress.round, rounds, may_split=True)
        batches = [trainer._prepare_input(batch) for batch in self.load(work, rounds, True)]
        self.note_data_loaded()
        labels = self._count_labels(work, batches)
        trainer.current_gradient_accumulation_steps = rounds
        self._call("on_step_begin")
        results, substeps = {}, 0
        for number, (microbatch, batch) in enumerate(zip(work, batches, strict=True)):
            substeps = self._end_substeps(substeps, microbatch.place.round - progress.round)
            result = self._run(microbatch, batch, labels(microbatch.place), number == len(work) - 1)
            if microbatch.counts:
                results[microbatch.place] = result
        self._end_substeps(substeps, rounds - 1)
        shared = {
            tuple(place): tuple(result._replace(loss=float(result.loss)))
            for place, result in results.items()
        }
        everyones = {
            BatchPlace(*k): _Result(*v) for part in self.exchange(shared) for k, v in part.items()
        }
        self.before_update()
        loss = self._add_up(everyones)
        norm = trainer._clip_grad_norm(self.loop.model) if self._args.max_grad_norm > 0 else None
        norm = float(trainer._get_grad_norm(self.loop.model, grad_norm=norm))
        self._call("on_pre_optimizer_step")
        step.update(self._update)
        state = trainer.state
        progress.round += rounds
        state.global_step += 1
        state.epoch = progress.epoch + progress.round / self._rounds_per_epoch
        progress.results["grad_norm"] = norm
        progress.todo.append("end_step")
        rate = progress.results["learning_rate"]
        self.report(state.global_step, {"loss": loss, "learning_rate": rate, "grad_norm": norm})

    def _prepare_model(self, checkpoint: str | None) -> Any:
        """All that Accelerate does to a model, short of wrapping it in DDP."""
        trainer = self._trainer
        prepare = trainer.accelerator.prepare_model
        trainer.model_wrapped = trainer.model
        if trainer.is_fsdp_enabled:
            return trainer._prepare_for_training(self._max_steps, self._loader, checkpoint)[0]
        with replaced(
            trainer.accelerator,
            prepare_model=lambda model, **_: prepare(model, evaluation_mode=True),
        ):
            model, _ = trainer._prepare_for_training(self._max_steps, self._loader, checkpoint)
        vars(model).pop("_is_accelerate_prepared", None)  # or Accelerate would never wrap it
        return model

    def _clip_shards(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        accelerator = self._trainer.accelerator
        if norm_type != 2 or torch.is_tensor(parameters):
            return type(accelerator).clip_grad_norm_(accelerator, parameters, max_norm, norm_type)
        accelerator.unscale_gradients()
        return self.loop.clip_shards(parameters, max_norm)

    def _call(self, hook: str) -> None:
        trainer = self._trainer
        control = getattr(trainer.callback_handler, hook)(
            self._args, trainer.state, trainer.control
        )
        vars(trainer.control).update(vars(control))  # a callback may return a new one

    def _next_rounds(self) -> int:
        left = self._rounds_per_epoch - self.progress.round
        self._rounds = self.rounds_available(min(self._args.gradient_accumulation_steps, left))
        return self._rounds

    def _count_labels(
        self, work: list[LogicalBatch], batches: list[Any]
    ) -> Callable[[BatchPlace], Any]:
        """Gives the number that a microbatch's loss is divided by."""
        counts = [tokens.count_labels(self._trainer, batch) for batch in batches]
        if None in counts:
            return lambda _: None
        own = [(each.place.rank, n) for each, n in zip(work, counts, strict=True) if each.counts]
        with self.loop.replica.stopwatch.waiting():
            everyones = list(itertools.chain.from_iterable(peers.gather(own)))
        is_global = self._args.average_tokens_across_devices
        return lambda place: tokens.as_items_in_batch(
            self._trainer, sum(n for rank, n in everyones if is_global or rank == place.rank)
        )

    def _end_substeps(self, done: int, due: int) -> int:
        for _ in range(done, due):
            self._call("on_substep_end")
        return max(done, due)

    def _run(self, microbatch: LogicalBatch, batch: Any, labels: Any, is_last: bool) -> _Result:
        trainer, place = self._trainer, microbatch.place
        trainer.accelerator.gradient_state._set_sync_gradients(is_last)
        rows: list[dict[str, Any]] = []

        def hold(logs: dict[str, Any], *_: Any, **__: Any) -> None:
            rows.append(attributes.mapped(logs, attributes.on_host))

        with (
            self.running(microbatch, is_last, place.round - self.progress.round),
            rank_info.as_logical_rank(
                trainer.accelerator, place.rank or int(self.rank > 0), self.size
            ),
            sft.collecting(trainer) as metrics,
            replaced(trainer, log=hold),
        ):
            loss = trainer.training_step(self.loop.model, batch, labels)
        operations = float(trainer.floating_point_ops(batch))
        return _Result(loss, operations, tokens.count_inputs(trainer, batch), metrics, rows)

    def _add_up(self, results: dict[BatchPlace, _Result]) -> float:
        """Every process keeps the totals of all logical ranks. Returns the step's loss."""
        trainer, state, loss = self._trainer, self._trainer.state, 0.0
        for _, places in itertools.groupby(sorted(results), lambda place: place.round):
            parts = [results[place] for place in places]
            for row in parts[0].rows:  # logical rank 0's, which are those that loggers get
                trainer.log(row)
            mean = sum(part.loss for part in parts) / self.size
            loss += mean
            if self._args.logging_nan_inf_filter and not math.isfinite(mean):
                mean = trainer._tr_loss / (1 + state.global_step - trainer._globalstep_last_logged)
            trainer._tr_loss = trainer._tr_loss + mean
            state.total_flos += sum(part.operations for part in parts)
            state.num_input_tokens_seen += sum(part.tokens for part in parts)
            if metrics := [part.metrics for part in parts if part.metrics]:
                sft.add_round(trainer, "train", metrics)
        return loss

    def _update(self) -> None:
        trainer = self._trainer
        trainer.optimizer.step()
        self._call("on_optimizer_step")
        self.progress.results["learning_rate"] = float(trainer._get_learning_rate())
        follows_metric = type(trainer.lr_scheduler).__name__ in ("ReduceLROnPlateau", "GreedyLR")
        follows_metric |= isinstance(
            trainer.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau
        )
        if not (follows_metric or trainer.accelerator.optimizer_step_was_skipped):
            trainer.lr_scheduler.step()

    def _begin_epoch(self) -> None:
        progress = self.progress
        epoch = progress.results["next_epoch"]
        if epoch >= self._epochs or (
            self._trainer.control.should_training_stop and epoch > progress.first_epoch
        ):
            progress.todo.append("finish")
            return
        self.begin_epoch(epoch)
        progress.round = progress.results["resumed_rounds"]
        progress.results.update(
            next_epoch=epoch + 1, resumed_rounds=0, grad_norm=None, learning_rate=None
        )
        self._call("on_epoch_begin")
        self.refresh_owners()

    def _end_epoch(self) -> None:
        if not self.progress.round:  # the data has run dry
            self._trainer.control.should_training_stop = True
        self._end("on_epoch_end")
        self.progress.todo.append("begin_epoch")

    def _end(self, hook: str) -> None:
        self._call(hook)
        self._plan_reporting(_REPORTING)

    def _plan_reporting(self, stages: list[str]) -> None:
        """The first that is due, since each may call for the later ones."""
        due = (name for name in stages if getattr(self._trainer.control, f"should_{name}"))
        self.progress.todo[:0] = itertools.islice(due, 1)

    def _log(self) -> None:
        trainer, results = self._trainer, self.progress.results
        if steps := trainer.state.global_step - trainer._globalstep_last_logged:
            total, trainer._tr_loss = trainer._tr_loss.item(), torch.zeros_like(trainer._tr_loss)
            logs = {"loss": total / steps}
            if results["grad_norm"] is not None:
                logs["grad_norm"] = results["grad_norm"]
            rate = results["learning_rate"]
            logs["learning_rate"] = trainer._get_learning_rate() if rate is None else rate
            trainer._total_loss_scalar += total
            trainer._globalstep_last_logged = trainer.state.global_step
            peers.gather(None)  # so that no rank logs unless rank 0 is there to
            trainer.log(logs, self._start_time)
        self._plan_reporting(["evaluate", "save"])

    def _evaluate(self) -> None:
        trainer = self._trainer
        is_best = trainer._determine_best_metric(metrics=self._run_evaluation(), trial=None)
        if self._args.save_strategy == "best":
            trainer.control.should_save = is_best
        self._plan_reporting(["save"])

    def _run_evaluation(self, skip_scheduler: bool = False) -> Any:
        trainer, handler = self._trainer, self._trainer.callback_handler
        held: list[tuple[Any, ...]] = []

        def hold(*call: Any) -> Any:
            held.append(call)
            return trainer.control

        with contextlib.ExitStack() as stack:
            if isinstance(trainer.eval_dataset, dict):  # a redo would log the first ones again
                stack.enter_context(replaced(handler, on_log=hold))
            metrics = trainer._evaluate(None, self._ignored_keys, skip_scheduler)
        for call in held:
            handler.on_log(*call)
        return metrics

    def _save(self) -> None:
        trainer = self._trainer
        trainer._save_checkpoint(self.loop.model, None)
        self.loop.finish_saving()
        peers.gather(None)
        self._best.after_saving()
        self._call("on_save")

    def _finish(self) -> None:
        trainer = self._trainer
        peers.gather(None)
        loading = {"_load_best_model": self._best.load} if self._best.weights else {}
        best, limit = trainer.state.best_model_checkpoint, self._args.save_total_limit
        if best and not loading and not os.path.isdir(best):
            limit = None  # it went with its node, so the other checkpoints must stay
        with replaced(trainer, **loading), replaced(self._args, save_total_limit=limit):
            output = trainer._finalize_training(None, self._samples, self._start_time)
        self.progress.results["output"], self.progress.is_over = tuple(output), True
