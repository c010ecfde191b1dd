"""Runs the cells one at a time, each on all the wanted ranks, and decides how each has ended."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from clustersession.model.errors import BadInput
from clustersession.model.snapshot import TimelineEvent
from clustersession.model.words import counted, ranks_in_words
from clustersession.runtimes.cells import service as cells
from clustersession.runtimes.cells.controller import notices
from clustersession.runtimes.cells.controller.cell_files import CellFiles
from clustersession.runtimes.cells.controller.store import CellRecord, CellStore
from clustersession.runtimes.cells.controller.workers import CellWorkers
from clustersession.runtimes.cells.messages import (
    AnswerCell,
    CellBecameJob,
    CellPage,
    CellRequest,
    CellRunning,
    CellsWanted,
    CellUpdate,
    CellView,
    CellWaiting,
    Finished,
    FollowCell,
    HaltCell,
    RunCell,
    WantsJob,
    lacking_warning,
)
from clustersession.runtimes.cells.service import CellService
from clustersession.scheduler.state import State

_PAGE_SECONDS = 0.1
_PEER_SECONDS = 1.0  # for ranks that have not failed to get as far as they can
_GATHER_SECONDS = 0.25  # for ranks that are about to raise the same error
_INTERRUPT_SECONDS = 3.0
_REGROUP_TRIES = 3


class CellRunner:
    def __init__(
        self,
        state: State,
        pool: CellWorkers,
        store: CellStore,
        files: CellFiles,
        caught_up: Callable[[], Awaitable[None]],
        cancel: Callable[[int], object],
    ) -> None:
        self._state, self._pool, self._store, self._caught_up = state, pool, store, caught_up
        self._files, self._cancel = files, cancel
        self._queue: deque[CellRecord] = deque()
        self._current: CellRecord | None = None  # some rank is still in it
        # The workers of the last regroup that no cell was waiting for.
        self._tried: tuple[int, ...] | None = None
        if store.latest and not store.latest.view.ended:
            self._current = store.latest

    async def serve(self) -> None:
        pool = self._pool
        self._mark(self._current.cell.number if self._current else None)
        if self._current:
            await self._run_to_end(self._current)
        while True:
            await pool.until(lambda: self._queue or self._could_regroup())
            if not self._queue:
                self._tried = pool.active_workers()
                await pool.regroup()
            elif await self._prepare(entry := self._queue[0]):
                self._begin(self._queue.popleft())
                await self._run_to_end(entry)
            else:
                self._queue.popleft()

    async def answer(self, request: CellRequest) -> CellPage:
        store, cursor = self._store, None
        entry = store.latest_work if request.id is None else store.recent.get(request.id)
        match request:
            case RunCell() if entry is None:
                entry = self._admit(request)
            case _ if entry is None:
                raise BadInput(f"Session {self._state.spec.name!r} has no such recent cell.")
            case FollowCell():
                cursor = request.cursor
            case HaltCell():
                self._halt(entry)
            case AnswerCell(rank=rank, prompt=prompt, text=text) if entry is self._current:
                self._pool.prompts.pop(entry.workers[rank], None)
                self._pool.amend(entry.workers[rank], answered=prompt, answer=text)
        found: CellRecord = entry
        if isinstance(request, RunCell | FollowCell):
            await self._pool.until(lambda: found.view.ended, _PAGE_SECONDS)
        return CellPage(found.id, self._view(found), store.output(found, cursor))

    def hear(self, message: CellUpdate) -> None:
        entry, news = self._current, message.news
        if isinstance(news, Finished | WantsJob):
            self._store.modules.add(news.imported)
        if self._pool.hear(message) and entry and isinstance(news, WantsJob):
            troubled = entry.view.interrupted or self._pool.troubles(entry.workers, echoes=True)
            if entry.view.job is None and not troubled:
                self._promote(entry, news)

    def notice(self, events: Sequence[TimelineEvent]) -> None:
        """The state has changed."""
        entry = self._current
        if entry and entry.view.job and not entry.view.ended:
            for message in notices.about_job(events, entry.view.job):
                self._store.tell(message)
        if moved := {event.node for event in events if event.kind == "network"}:
            self._leave_network(moved)
        if not (entry and entry.cell.is_replayed and not entry.view.ended):
            self._pool.replay(self._store.setup)
        self._pool.wake()

    def tick(self) -> None:
        entry, pool = self._current, self._pool
        if entry and entry.view.job is None:
            finished = {
                r: pool.finished[w] for r, w in enumerate(entry.workers) if w in pool.finished
            }
            limits = {
                group: (rank, count)
                for rank, done in finished.items()
                for group, count in (done.collectives or {}).items()
            }
            for worker in pool.busy(entry.workers) if limits else ():
                pool.amend(worker, finished_peers=limits)

    def _admit(self, request: RunCell) -> CellRecord:
        if refusal := cells.refusal(self._state):
            raise BadInput(refusal)
        entry = self._store.enter(request.id, request.cell)
        self._queue.append(entry)
        self._pool.wake()
        return entry

    def _halt(self, entry: CellRecord) -> None:
        if not entry.view.ended:
            entry.view = replace(entry.view, interrupted=True)
        if entry.view.job and not entry.view.ended:
            self._cancel(entry.view.job)
        if entry.workers == () and not entry.view.ended:
            self._store.end(entry, entry.view)
        if self._current and self._current.view.ended:  # ranks that would not leave it before
            self._pool.halt(self._current.workers, patience=0)
        self._pool.wake()

    def _leave_network(self, moved: set[str | None]) -> None:
        """A collective over a network that has failed would wait for ever."""
        seated = [worker for worker in CellService.of(self._state).active_workers() if worker.seat]
        if any(worker.node in moved for worker in seated):
            in_job = self._current is not None and self._current.view.job is not None
            self._pool.halt(() if in_job else [worker.id for worker in seated], patience=math.inf)
            self._tried = None

    def _could_regroup(self) -> bool:
        state = self._state
        if self._pool.active_workers() in (self._pool.group, self._tried):
            return False
        return not cells.refusal(state) and not cells.obstacle(state)

    async def _prepare(self, entry: CellRecord) -> bool:
        """Wait for all ranks, in a sound group. Failing that, the cell ends without having run."""
        state, pool = self._state, self._pool
        failures: list[dict[int, str]] = []
        if not entry.view.ended and (
            not CellService.of(state).wanted or CellService.of(state).failed_starts
        ):
            pool.post(CellsWanted())
        while not entry.view.ended:
            if refusal := self._refusal():
                self._store.end(entry, replace(entry.view, refusal=refusal))
            elif cells.obstacle(state):
                pool.post(CellWaiting(True))
                await pool.until(
                    lambda: entry.view.ended or self._refusal() or not cells.obstacle(state)
                )
            elif len(failures) == _REGROUP_TRIES:
                self._store.end(entry, replace(entry.view, errors=failures[-1]))
            elif pool.group != pool.active_workers():
                failures += filter(None, [await pool.regroup()])
            elif unfit := self._unfit(entry):
                self._store.end(entry, unfit)
            else:
                return True
        pool.post(CellWaiting(False))
        pool.wake()
        return False

    def _refusal(self) -> str | None:
        service = CellService.of(self._state)
        if len(service.failed_starts) >= cells.START_TRIES:
            return f"New ranks keep dying before their first cell. {service.failed_starts[-1]}"
        return cells.refusal(self._state) or (None if service.wanted else "The cells were reset.")

    def _unfit(self, entry: CellRecord) -> CellView | None:
        group, failed = self._pool.group, self._pool.failed_replays
        if (beyond := max(entry.cell.ranks or (0,))) >= len(group):
            refusal = f"There is no rank {beyond}: cells run on {counted(len(group), 'rank')}."
            return replace(entry.view, refusal=refusal)
        errors = {
            rank: f"{failed.pop(w)} {notices.NOT_RUN}"
            for rank, w in enumerate(group)
            if w in failed
        }
        return replace(entry.view, errors=errors) if errors else None

    def _begin(self, entry: CellRecord) -> None:
        before, workers = self._store.latest, self._pool.group
        ranks, jobs = len(entry.cell.ranks or workers), self._state.jobs_made
        entry.view = replace(entry.view, ranks=ranks, jobs_before=jobs)
        self._current = entry
        self._store.begin(entry, workers)
        if before and before.workers != workers:
            for message in notices.about_change(before.workers, workers):
                self._store.tell(message)
        if edited := self._store.modules.read_edits():
            self._store.tell(notices.about_edits(edited))
        self._mark(entry.cell.number)

    def _promote(self, entry: CellRecord, request: WantsJob) -> None:
        job, cell = self._state.jobs_made + 1, entry.cell
        entry.view = replace(entry.view, job=job)
        self._store.keep_as_job(cell, job)
        self._store.save(entry)
        if request.lacking:
            self._store.tell(lacking_warning(request.lacking))
        self._pool.post(CellBecameJob(cell.shown_number, cell.folder, entry.workers))

    async def _run_to_end(self, entry: CellRecord) -> None:
        pool, workers = self._pool, entry.workers
        modules = self._store.modules
        pool.run(replace(entry.cell, modules=modules.news_for(workers)), workers)
        await pool.until(
            lambda: entry.view.job or entry.view.interrupted or pool.is_decided(workers)
        )
        view = await (self._as_job(entry) if entry.view.job else self._as_cell(entry))
        if view.errors or view.interrupted:  # a rank may not have got as far as taking them
            modules.send_again()
        self._store.end(entry, view)
        self._mark(None)
        pool.wake()
        if not entry.cell.is_replayed:
            await asyncio.sleep(0)  # its client's answer goes first
        self._store.settle(entry)
        self.notice(())
        await pool.until(lambda: not pool.busy(workers))
        self._current = self._tried = None

    async def _as_job(self, entry: CellRecord) -> CellView:
        job = self._state.job(entry.view.job or 0)
        await self._pool.until(lambda: job is None or job.done)
        await self._caught_up()
        self._pool.halt(entry.workers, patience=0)
        return entry.view

    async def _as_cell(self, entry: CellRecord) -> CellView:
        pool, workers = self._pool, entry.workers
        if not pool.busy(workers) and not pool.troubles(workers, echoes=True):
            results = [pool.finished[worker] for worker in workers]
            if not _are_in_step(results):
                pool.group = ()
                self._store.tell(notices.OUT_OF_STEP)
            chosen = entry.cell.ranks or range(len(workers))
            return replace(entry.view, results=tuple(results[rank] for rank in chosen))
        interrupted = entry.view.interrupted
        pool.halt(workers, patience=0 if interrupted else _PEER_SECONDS)
        await pool.until(
            lambda: not pool.busy(workers), _INTERRUPT_SECONDS if interrupted else _GATHER_SECONDS
        )
        if interrupted:
            return entry.view
        await pool.until(lambda: not pool.busy(workers) or pool.troubles(workers, echoes=False))
        errors = pool.troubles(workers, echoes=False) or pool.troubles(workers, echoes=True)
        errors = await self._files.explain(entry.cell, workers, errors)
        return replace(entry.view, errors=errors)

    def _mark(self, cell: int | None) -> None:
        """A decision takes longer than a short cell, so one follows only if a node waits for it."""
        is_awaited = cell is None and any(node.drain for node in self._state.nodes.values())
        self._pool.post(CellRunning(cell), "soon" if is_awaited else "later")

    def _view(self, entry: CellRecord) -> CellView:
        pool, view, current = self._pool, entry.view, self._current
        if view.ended:
            return view
        if entry is current:
            asking = {r: pool.prompts[w] for r, w in enumerate(entry.workers) if w in pool.prompts}
            job = self._state.job(view.job or 0)
            reason = job.waiting if job else ""
            return replace(view, prompts=asking, reason=reason)
        if current:
            busy = set(pool.busy(current.workers))
            ranks = [rank for rank, worker in enumerate(current.workers) if worker in busy]
            advice = notices.STUCK if current.view.ended else notices.RUNNING
            reason = f"Cell {current.view.number} still runs on {ranks_in_words(ranks)}. {advice}"
            return replace(view, reason=reason)
        return replace(view, reason=cells.obstacle(self._state) or "The ranks are connecting.")


def _are_in_step(results: Sequence[Finished]) -> bool:
    agreed: dict[str, int] = {}
    for result in results:
        counts = result.collectives
        if counts is None or any(
            agreed.setdefault(g, count) != count for g, count in counts.items()
        ):
            return False
    return sum(result.sent for result in results) == 0
