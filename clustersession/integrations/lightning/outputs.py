"""What rank 0 alone writes: logged rows and checkpoints.

Every rank holds each of them until rank 0 is known to have written it, so a new rank 0 can.
"""

import contextlib
import copy
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from clustersession.elastic.supervision import supervisor
from clustersession.integrations import peers
from clustersession.integrations.patching import replaced
from clustersession.integrations.staged_loop import StagedLoop
from clustersession.model.debug import log_and_ignore


class Row(NamedTuple):
    logger: int
    metrics: dict[str, float]
    step: int | None


class FileOperation(NamedTuple):
    method: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]


class Outputs:
    def __init__(self, trainer: Any, size: int, loop: StagedLoop) -> None:
        self._trainer, self._size, self._loop = trainer, size, loop
        self._sharded_saves: list[tuple[int, int, str]] = []  # the step, the stage and the path
        self.rows: list[Row] = []  # not yet written
        self.files: list[FileOperation] = []
        self.written: list[Row] = []  # to CSV files, which a new rank 0 writes anew
        self.is_due = self.has_saved = False
        self.is_muted = self.is_in_batch = self.tolerates_loss = False
        self._loggers = list(trainer.loggers)
        self._writers = [logger.log_metrics for logger in self._loggers]
        strategy = trainer.strategy
        names = ("barrier", "broadcast", "reduce", "save_checkpoint", "remove_checkpoint")
        self._native = {name: getattr(strategy, name) for name in names}

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """The strategy's agreements outlast the loss of a rank, so that no hook is cut short."""
        save = functools.partial(self._on_file, "save_checkpoint")
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                replaced(
                    self._trainer.strategy,
                    barrier=self._barrier,
                    broadcast=self._broadcast,
                    reduce=self._reduce,
                    reduce_boolean_decision=self._decide,
                    save_checkpoint=self._on_sharded_save if self._loop.is_sharded else save,
                    remove_checkpoint=functools.partial(self._on_file, "remove_checkpoint"),
                )
            )
            for index, logger in enumerate(self._loggers):
                stack.enter_context(
                    replaced(logger, log_metrics=functools.partial(self._hold, index))
                )
            yield

    def deliver(self) -> None:
        """All ranks call this."""
        is_leader = supervisor().status.rank == 0
        self.is_due, known = False, len(self.written)
        if is_leader:
            self._write()
        new = peers.gather(self.written[known:] if is_leader else None)[0]
        self.written[known:], self.rows, self.files = new, [], []

    def settle(self, is_new_leader: bool) -> None:
        """In a new attempt: write what the last rank 0 may not have, and agree on the rest."""
        if self._loop.is_sharded:
            self._remove_undone_saves()
        own = (len(self.written), self.versions())
        lengths, all_versions = zip(*peers.gather(own), strict=True)
        self.adopt_versions(all_versions[0])
        if is_new_leader:
            self._reopen_loggers()
        tail = self.written[min(lengths) :] if supervisor().status.rank == 0 else None
        self.written[min(lengths) :] = peers.gather(tail)[0]
        self.deliver()

    def versions(self) -> list[Any]:
        return [vars(logger).get("_version") for logger in self._loggers]

    def adopt_versions(self, versions: list[Any]) -> None:
        """So that all log into the folder that the first rank 0 chose."""
        for logger, version in zip(self._loggers, versions, strict=True):
            if version is not None and getattr(logger, "_version", version) != version:
                self._close(logger)
                logger._version = version

    def _remove_undone_saves(self) -> None:
        """They will be written again, and Lightning would give those other names."""
        saves = {save for own in peers.gather(self._sharded_saves) for save in own}
        now = (self._loop.position.step, self._loop.position.stage)
        for path in {save[2] for save in saves if save[:2] >= now}:
            if supervisor().status.rank == 0:
                self._native["remove_checkpoint"](path)
        self._sharded_saves = [save for save in saves if save[:2] < now]

    def _on_sharded_save(self, checkpoint: Any, filepath: Any, **keywords: Any) -> None:
        """All ranks write it together, so the loss of one cuts it short."""
        loop, self.has_saved = self._loop, True
        self._sharded_saves = [it for it in self._sharded_saves if it[0] >= loop.earliest_step]
        self._sharded_saves.append((loop.position.step, loop.position.stage, str(filepath)))
        self._native["save_checkpoint"](checkpoint, filepath, **keywords)

    def _hold(self, logger: int, metrics: dict[str, Any], step: int | None = None) -> None:
        if not self.is_muted:
            plain = {k: v.item() if hasattr(v, "item") else v for k, v in metrics.items()}
            self.rows.append(Row(logger, plain, step))

    def _write(self) -> None:
        while self.files:
            method, args, keywords = self.files.pop(0)
            self._native[method](*args, **keywords)
        rows, self.rows = self.rows, []
        for row in rows:
            self._writers[row.logger](row.metrics, row.step)
        self.written += [row for row in rows if _is_a(self._loggers[row.logger], "CSVLogger")]
        for logger in self._loggers if rows else ():
            logger.save()
            if _is_a(logger, "TensorBoardLogger"):
                logger.experiment.flush()  # or a kill would lose the last two minutes

    def _reopen_loggers(self) -> None:
        for index, logger in enumerate(self._loggers):
            if _is_a(logger, "CSVLogger"):
                self._close(logger)
                with log_and_ignore(OSError):
                    os.remove(os.path.join(logger.log_dir, "metrics.csv"))
                for row in self.written:
                    if row.logger == index:
                        self._writers[index](row.metrics, row.step)
                logger.save()

    def _close(self, logger: Any) -> None:
        if _is_a(logger, "CSVLogger") or _is_a(logger, "TensorBoardLogger"):
            logger._experiment = None

    def _gather(self, value: Any) -> list[Any] | None:
        """None once a rank is lost."""
        # A script for one rank may call these on rank 0 alone. But shards need one path to go to.
        if self._size == 1 and not self._loop.is_sharded:
            return [value]
        with self._despite_loss():
            return peers.gather(value)
        return None

    @contextlib.contextmanager
    def _despite_loss(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            group = supervisor().group
            if group is None or not self._loop.is_lost_peer(error):
                raise
            supervisor().abort(group)

    def _barrier(self, *args: Any, **keywords: Any) -> None:
        if not self.is_in_batch:
            self._gather(None)

    def _broadcast(self, value: Any, src: int = 0) -> Any:
        if self.is_in_batch:
            return self._native["broadcast"](value, src)
        values = self._gather(value)
        return values[src] if values and src < len(values) else value

    def _decide(self, decision: bool, all: bool = True) -> bool:
        decisions = self._gather(bool(decision)) or [bool(decision)]
        return False not in decisions if all else True in decisions

    def _reduce(self, tensor: Any, *args: Any, **keywords: Any) -> Any:
        with self._despite_loss() if self.tolerates_loss else contextlib.nullcontext():
            return self._native["reduce"](tensor, *args, **keywords)
        return tensor

    def _on_file(self, method: str, *args: Any, **keywords: Any) -> None:
        self.has_saved |= method == "save_checkpoint"
        self._native[method](*args, **keywords)  # which does nothing except on rank 0
        is_confirmed = self.is_in_batch or self._gather(None) is not None
        if not is_confirmed and supervisor().status.rank != 0:
            self.files.append(FileOperation(method, copy.deepcopy(args), keywords))


def _is_a(logger: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(logger).__mro__)
