"""Watches a plain cell for ranks that wait in a collective for ever."""

import asyncio
import time
from dataclasses import replace

from clustersession.controller.controller import Controller
from clustersession.controller.job_monitor import busy_ranks
from clustersession.diagnosis.collectives import find_fault
from clustersession.diagnosis.hangs import HangWatch
from clustersession.diagnosis.stacks import in_words
from clustersession.model.orders import NO_JOB
from clustersession.model.stacks import FINISHED, Stack
from clustersession.runtimes.cells.controller.store import CellRecord, CellStore
from clustersession.runtimes.cells.controller.workers import CellWorkers


class CellHangMonitor:
    def __init__(self, controller: Controller, pool: CellWorkers, store: CellStore) -> None:
        self._controller, self._pool, self._store = controller, pool, store
        self._entry: CellRecord | None = None
        self._watch = HangWatch(0.0)
        self._chunk, self._has_told = 0, False
        self._looking: asyncio.Task[None] | None = None

    def tick(self) -> None:
        entry, now, chunk = self._store.latest, time.monotonic(), self._controller.writer.last_chunk
        if entry is None or entry.view.ended or entry.view.job or not entry.workers:
            return
        if entry is not self._entry or self._pool.prompts:  # the others may wait for a debugger
            self._entry, self._watch, self._has_told = entry, HangWatch(now), False
        elif chunk != self._chunk:
            self._watch.heard(0, [f"line {chunk}"], now)
        self._chunk = chunk
        is_free = self._looking is None or self._looking.done()
        if is_free and not self._has_told and self._watch.wants_stacks(now):
            self._looking = asyncio.create_task(self._look(entry, self._watch))

    async def _look(self, entry: CellRecord, watch: HangWatch) -> None:
        ranks = [rank for rank in self._controller.snapshot().ranks if rank.job == NO_JOB]
        busy = self._pool.busy(entry.workers)
        taken = await self._controller.monitor.stacks_of(NO_JOB, ranks)
        if watch is not self._watch or entry.view.ended or busy != self._pool.busy(entry.workers):
            return
        at_work = {entry.workers.index(worker) for worker in busy}
        stacks = [stack if stack.rank in at_work else _as_finished(stack) for stack in taken]
        hang, fault = watch.saw(stacks, busy_ranks(ranks), time.monotonic()), find_fault(stacks)
        if fault and fault.is_mismatch and all(s.waits_in or s.has_finished for s in stacks):
            self._has_told = True
            reason = f"The ranks are out of step: {fault.description}. So {in_words(stacks)}."
            self._pool.fail(busy, f"{reason} The cell was ended, and its variables stay.")
        elif hang and any(stack.waits_in for stack in stacks):
            self._has_told = True
            self._store.tell(f"{hang.summary} Interrupt the cell to end it. Its variables stay.")


def _as_finished(stack: Stack) -> Stack:
    return replace(stack, frames=(), absence=FINISHED, facts=replace(stack.facts, finished=True))
