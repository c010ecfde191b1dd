"""Does what the controller wants of this rank, one task at a time."""

import functools
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import BadInput
from clustersession.rank import channel, displays, evaluation
from clustersession.runtimes.cells.messages import (
    Assignment,
    Cell,
    Finished,
    Regroup,
    Replay,
    WantsJob,
    value_blob,
)
from clustersession.runtimes.cells.worker import failures
from clustersession.runtimes.cells.worker.agent_channel import AgentChannel
from clustersession.runtimes.cells.worker.interrupts import SIGNAL, InterruptibleTask
from clustersession.runtimes.cells.worker.job_context import JobContext
from clustersession.runtimes.cells.worker.namespace import Namespace
from clustersession.runtimes.cells.worker.process_group import CellGroup
from clustersession.runtimes.cells.worker.prompts import RemoteInput
from clustersession.runtimes.cells.worker.training import CellSupervisor

_INLINE_BYTES = 64 << 10


class CellProcess:
    def __init__(self) -> None:
        self._namespace, self._group = Namespace(), CellGroup()
        self._namespace.variables["device"] = self._group.device
        self._training = CellSupervisor(self._enter_loop, self._seat)
        self._task: InterruptibleTask | None = None
        self._assignment: int | None = None  # the last that was begun
        self._halts = self._rank = self._world_size = 0
        self._cell: Cell | None = None
        self._job: JobContext | None = None
        self._last = Finished()
        self._unfit: Finished | None = None  # a failed replay, which nobody has been told of
        self._line = AgentChannel(self._follow_orders)
        signal.signal(SIGNAL, self._on_signal)
        displays.outlets.append(self._line.show)
        RemoteInput(self._line)

    def serve(self) -> None:
        line = self._line
        while True:
            line.read_until(
                lambda: self._new_assignment() or (self._assignment is not None and line.is_in_job)
            )
            if assignment := self._new_assignment():
                self._assignment, self._halts = assignment.id, 0
                self._last = self._attempt(functools.partial(self._do, assignment))
                spoilt = isinstance(assignment.task, Replay) and self._last.error
                self._unfit = self._last if spoilt else None
                if self._job:
                    self._leave_job()
                imported = self._namespace.modules.take_unreported()
                line.finish(
                    assignment, self._for_controller(replace(self._last, imported=imported))
                )
            else:
                self._join_job()
            if self._last.value is not None:
                self._last = replace(self._last, value=None)

    def _new_assignment(self) -> Assignment | None:
        assignment = self._line.assignment
        return assignment if assignment and assignment.id != self._assignment else None

    def _join_job(self) -> None:
        job_assignment = self._line.job_assignment
        assert job_assignment is not None
        self._job = job = JobContext(job_assignment)
        if not job_assignment.under_way:  # or else it ended here before it was a job
            self._group.close()
            self._last = self._unfit or self._attempt(lambda task: self._run(job.cell(), task))
        self._leave_job()

    def _attempt(self, work: Callable[[InterruptibleTask], bytes | None]) -> Finished:
        self._task = task = InterruptibleTask(self._abort_collectives)
        self._follow_orders()
        try:
            try:
                with self._line.heard_in_background():
                    value = work(task)
            finally:
                self._task = None
                self._tidy(task)
        except BaseException as error:
            return failures.describe_failure(error, task)
        return Finished(
            value=value, collectives=self._group.collectives(), sent=self._group.counts.sent
        )

    def _tidy(self, task: InterruptibleTask) -> None:
        task.end()
        sys.settrace(None)  # a debugger's
        with log_and_ignore(Exception):  # the cell may have closed or replaced them
            sys.stdout.flush()
            sys.stderr.flush()
        self._training.end_job()

    def _do(self, assignment: Assignment, task: InterruptibleTask) -> bytes | None:
        match assignment.task:
            case Regroup(seat):
                self._seat(seat.rank, seat.world_size)
                self._group.form(assignment.task)
            case Replay(cells, rank, world_size):
                self._seat(rank, world_size)
                self._replay(cells)
            case Cell(ranks=ranks) if ranks is None or self._rank in ranks:
                return self._run(assignment.task, task)
            case Cell():
                self._namespace.follow_edits(assignment.task)
        return None

    def _replay(self, cells: tuple[Cell, ...]) -> None:
        """Replay every cell, since the later ones may not depend on one that fails."""
        failure = None
        for cell in cells:
            try:
                self._evaluate(cell)
                displays.show_figures()
            except BaseException as error:
                failure = (
                    failure
                    or f"{evaluation.describe(error)}This new rank could not replay {cell.name}."
                )
        if failure:
            raise failures.CellError(failure)

    def _run(self, cell: Cell, task: InterruptibleTask) -> bytes | None:
        def run() -> bytes | None:
            value = self._evaluate(cell)
            self._group.finish_collectives()
            if cell.shows:
                displays.show_ending(None if evaluation.is_silenced(cell.source) else value)
                return None
            displays.show_figures()
            return None if value is None else channel.pickled_value(value)

        return task.run_interruptibly(run)

    def _evaluate(self, cell: Cell) -> Any:
        self._cell = cell
        if cell.kind != "setup":
            return self._namespace.run(
                cell, self._become_job if cell.kind == "background" else None
            )
        before = self._group.collectives()
        try:
            with self._group.without_collectives(self._rank, self._world_size):
                value = self._namespace.run(cell)
        except Exception as error:
            if not failures.passes_through_collective(error):
                raise
            raise failures.CellError(
                failures.traceback_with_message(error, failures.SETUP_COMMUNICATES)
            ) from None
        if self._group.collectives() != before:
            raise failures.CellError(failures.SETUP_COMMUNICATES)
        return value

    def _become_job(self) -> None:
        line = self._line
        if self._job is None:
            namespace = self._namespace
            line.ask(WantsJob(namespace.lacking(), namespace.modules.take_unreported()))
            line.wait(lambda: line.is_in_job)
            assert line.job_assignment is not None
            self._job = JobContext(line.job_assignment)

    def _enter_loop(self) -> None:
        cell = self._cell
        if self._task is None or cell is None or cell.is_replayed or cell.ranks is not None:
            raise BadInput(
                "An elastic loop runs on all ranks, in a cell without --setup or --ranks."
            )
        self._become_job()
        self._group.close()

    def _leave_job(self) -> None:
        job, self._job, job_assignment = self._job, None, self._line.job_assignment
        assert job is not None
        assert job_assignment is not None
        self._line.left_job = job_assignment.worker
        job.leave(self._last, job_assignment.evicted)
        self._last = replace(self._last, value=None)

    def _for_controller(self, finished: Finished) -> Finished:
        if finished.value is None or len(finished.value) <= _INLINE_BYTES:
            return finished
        blob = value_blob(self._rank, self._assignment or 0)
        try:
            channel.deliver_pickled(blob, finished.value)
        except OSError as error:
            return Finished(f"Its value could not be handed in: {error}.")
        return replace(finished, value=None, blob=blob)

    def _seat(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._namespace.variables.update(rank=rank, world_size=world_size)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))

    def _abort_collectives(self) -> None:
        self._group.abort()
        self._training.abort_job()

    def _on_signal(self, *_: object) -> None:
        if task := self._task:
            task.raise_if_due()

    def _follow_orders(self) -> None:
        """Act on what is said about the running task. Any thread may call this."""
        task, assignment, job_assignment = (
            self._task,
            self._line.assignment,
            self._line.job_assignment,
        )
        if task is None or assignment is None:
            return
        if job_assignment and job_assignment.evicted and self._line.is_in_job and not task.halted:
            if self._job or job_assignment.under_way:
                task.halt(patience=0, repeat=True)
        elif assignment.id == self._assignment and assignment.halts > self._halts:
            self._halts = assignment.halts
            task.halt(assignment.patience)
        elif assignment.id == self._assignment and assignment.finished_peers:
            task.halt_if(self._find_unmatched_collective)

    def _find_unmatched_collective(self) -> str:
        assignment, ours = self._line.assignment, self._group.collectives() or {}
        for group, (peer, theirs) in ((assignment and assignment.finished_peers) or {}).items():
            if ours.get(group, 0) > theirs:
                return f"Rank {peer} finished the cell without calling this rank's last collective."
        return ""
