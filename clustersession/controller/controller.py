"""Feeds the scheduler, stores what it decides, and only then acts on it."""

import asyncio
import contextlib
import itertools
import logging
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from clustersession import scheduler
from clustersession.controller.agent_connection import ConnectionContext
from clustersession.controller.file_tasks import FileTasks
from clustersession.controller.fleet import Fleet
from clustersession.controller.folders import Folders
from clustersession.controller.job_code import JobCodeStore
from clustersession.controller.job_monitor import JobMonitor
from clustersession.controller.pacer import Pacer
from clustersession.controller.recorder import Recorder
from clustersession.controller.runtimes import RuntimeControllers, Urgency
from clustersession.controller.saved_endings import saved_endings
from clustersession.controller.state_rows import StateRows
from clustersession.history import takeover
from clustersession.history.sessions import Owner, SessionFolder
from clustersession.history.writer import Writer
from clustersession.host.tasks import TaskOwner
from clustersession.model import debug
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.model.orders import NO_JOB
from clustersession.model.records import Progress
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.snapshot import ENDED, JobView, Snapshot, TimelineEvent
from clustersession.model.specs import Term
from clustersession.protocol.agent import AskStacks
from clustersession.protocol.requests import Accepted, Submit
from clustersession.providers import Desk, find_provider
from clustersession.scheduler.events import (
    Adopted,
    Charged,
    Event,
    Lost,
    Noted,
    Noticed,
    Observed,
    Recalled,
    Suspended,
    Tick,
)
from clustersession.scheduler.files_state import CancelTransfer, StartTransfer
from clustersession.scheduler.orders import Orders
from clustersession.scheduler.pacing import usual_pace
from clustersession.scheduler.state import State
from clustersession.scheduler.turn import (
    Allocate,
    AnnounceCheckpoints,
    Archive,
    Boot,
    Effect,
    RecordNodes,
    Release,
    RemoveCheckpoints,
    Turn,
)
from clustersession.scheduler.view import node_view, snapshot_of
from clustersession.transport.dialer import Dialer
from clustersession.transport.serving import Questions

_log = logging.getLogger(__name__)
_CATCH_UP_SECONDS = 30.0
_FLUSH_SECONDS = 2.0
_TERM_SECONDS = 3.0  # a smaller change in an allocation's end is only rounding


class Controller:
    def __init__(self, folder: SessionFolder, owner: Owner) -> None:
        self._folder, self._owner = folder, owner
        self._record = record = folder.record()
        self.writer = Writer(folder.path)
        self.service_token = folder.service_token()
        self._rows, saved = StateRows(), self.writer.state()
        self._is_adopting = bool(saved)
        self.state = (
            self._rows.load(saved.values())
            if saved
            else State(record.spec, record.spec.nodes, record.capacity)
        )
        self.monitor = JobMonitor(self.state, self.post, self._ask_stacks)
        self.recorder = Recorder(
            self.writer, self.monitor, self._on_news, self._on_runtime_record, self.post
        )
        self.version = owner.epoch << 32  # never one that an earlier controller gave out
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.questions = Questions()
        state, spec, desk = self.state, record.spec, self._desk()
        provider = find_provider(spec.provider)(**spec.settings).connect(spec, desk)
        self.dialer = Dialer(spec, provider, desk, state.strays, state.files.left_behind)
        self.folders = Folders(state, self.dialer, folder.path)
        self._code = JobCodeStore(self.writer, state)
        context = ConnectionContext(
            owner.epoch,
            self.dialer,
            self.recorder,
            self.post,
            self._code.piece,
            self.step_down,
            provider.doubt,
        )
        self.fleet = Fleet(context, provider, state, self.folders, self.until)
        self._file_tasks = FileTasks(state, record.id, self.folders, self.fleet, self.post)
        self.runtimes = RuntimeControllers(self, self._die)
        self._orders = Orders(record.id, self.service_token)
        self._turns: list[Turn] = []  # not stored yet
        self._effects: list[Effect] = []  # stored, and not begun yet
        self._flushed: object = None
        self._ticks = 0
        self._pacer, self._undecided = Pacer(self._act), False
        self._alarm: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        # Each with the first version in which it had left the state.
        self._archived = [(self.version, job) for job in self.writer.archived_jobs()]
        self._to_archive: list[JobView] = []  # gone from the state, and not in the history yet
        self._jobs_stored = self.state.jobs_made
        self._view = snapshot_of(self.state)
        self._debug_log = debug.file_handler(folder.debug_log)

    async def run(self) -> None:
        """Returns when the session has stopped."""
        endings = list(saved_endings(self._folder.path, self.state))
        for ending in endings:
            self._turns.append(scheduler.record_event(self.state, ending.observed, ending.time))
        self.post(Adopted() if self._is_adopting else Tick())
        for ending in endings:
            ending.record(self.recorder)
        self._pacer.now()
        self.fleet.fence_all()
        tasks = TaskOwner(self._die)
        tasks.start(self._keep_flushing())
        tasks.start(self.fleet.watch_for_lateness())
        while not self.ended.done():
            await asyncio.wait([self.ended], timeout=1)
            self._tick()
        tasks.cancel()
        self.ended.result()
        self.runtimes.close()
        await self._file_tasks.close()
        await self.fleet.close()

    def post(self, event: Event, urgency: Urgency = "soon") -> None:
        if not isinstance(event, Observed | Tick):  # these come all the time
            _log.debug("%s", event)
        try:
            for each in (*self.recorder.take_progress(), event):
                self._turns.append(scheduler.record_event(self.state, each, time.time()))
        except Exception as error:
            # The state may be half changed. The stored one is whole, for the next controller.
            self._die(error)
        self._undecided = True
        if urgency == "now":
            self._pacer.now()
        elif urgency == "soon":
            self._pacer.soon()

    def submit(self, request: Submit) -> None:
        with log_and_ignore(EOFError):
            self.accept(request)
        self.carry_out()

    def accept(self, request: Submit) -> Accepted:
        """Decide and store. `carry_out` must follow."""
        if self.ended.done():
            raise EOFError  # the client turns to the next controller, or to the history
        try:
            return self._decide(request)
        except ClusterError:
            raise
        except Exception as error:
            self._die(error)
            raise EOFError from None

    def _decide(self, request: Submit) -> Accepted:
        answer = self.writer.answer_to(request.id)
        if answer is not None:
            return Accepted(answer)
        if request.code is not None or request.code_file:
            self._code.keep(self.state.jobs_made + 1, request)
        turn = scheduler.on_command(self.state, request.command, time.time())
        _log.debug("Obeyed %s.", type(request.command).__name__)
        if isinstance(request.command, RuntimeData):
            self.runtimes[request.command.runtime].accepted(request.command)
        self._take(turn)
        with self.recorder.tolerating_full_disk():
            self.writer.save_answer(request.id, turn.answer)
        self._store()
        if request.code_file:
            Path(request.code_file).unlink(missing_ok=True)
        return Accepted(turn.answer, turn.warning)

    def carry_out(self) -> None:
        self._pacer.now()

    def step_down(self) -> None:
        """Exit for a successor. Closing the database now would remove its write-ahead log."""
        if not self.state.spec.remote:  # it cannot reach these nodes, and will start its own
            self.fleet.dismiss()
        takeover.mark_left(self._folder, self._owner)
        os._exit(0)

    def progress(self, number: int) -> Progress | None:
        job = self.state.job(number)
        return self.recorder.progress_of(job.id, job.attempt) if job and not job.done else None

    def snapshot(self, known: int = 0) -> Snapshot:
        """Without the jobs that were archived already in the version that is `known`."""
        view, jobs = self._view, list(self._view.jobs)
        for index, job in enumerate(jobs):
            if job.state not in ENDED and (latest := self.progress(job.id)):
                jobs[index] = replace(job, step=latest.step, values=latest.values)
        ranks = tuple(map(self.recorder.with_latest, view.ranks))
        children = self.recorder.child_ranks.at_work(view, usual_pace(self.state).hold)
        ranks += tuple(self.recorder.with_latest(each, own_load=True) for each in children)
        view = replace(view, jobs=tuple(jobs), ranks=ranks, version=self.version)
        if not self.state.stopped:  # the last one is stored, and holds no runtime's classes
            for runtime in self.runtimes:
                view = runtime.amend(view)
        news = itertools.takewhile(lambda each: each[0] > known, reversed(self._archived))
        jobs = sorted([*view.jobs, *(job for _, job in news)], key=lambda job: job.id)
        return replace(view, jobs=tuple(jobs))

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    async def caught_up(self) -> None:
        """Wait for the output and results that came before the last statuses."""
        if not self.fleet.caught_up:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.until(lambda: self.fleet.caught_up), _CATCH_UP_SECONDS)

    def _tick(self) -> None:
        self._ticks += 1
        if self._ticks % max(1, round(usual_pace(self.state).hold)) == 0:  # there is no news sooner
            self.recorder.tick(snapshot := self.snapshot())
            self.monitor.tick(snapshot)
            self.recorder.forget_all_but(self._present_attempts())
        self.recorder.commit()
        self.fleet.tick()
        for runtime in self.runtimes:
            runtime.tick()
        if self._undecided:
            self._pacer.soon()

    async def _keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            await asyncio.to_thread(takeover.flush_history, self._folder.path)

    def _present_attempts(self) -> set[tuple[int, int]]:
        of_services = {(NO_JOB, service.attempt) for service in self.state.services.values()}
        return of_services | {(job.id, job.attempt) for job in self.state.running_jobs}

    def _desk(self) -> Desk:
        nodes = self.state.nodes

        async def ask(prompt: str) -> str:
            asked = prompt.strip().rpartition("\n")[2]
            self.post(Noted("question", f"A login asks {asked!r}; any call that waits shows it."))
            return await self.questions.ask(prompt)

        def notice(name: str, detail: str, term: Term | None) -> None:
            node = nodes.get(name)
            known = node.term if node else None
            moved = term and (known is None or abs(term.ends_at - known.ends_at) > _TERM_SECONDS)
            if node and (moved or detail != node.detail):
                self.post(Noticed(name, detail, term if moved else None))

        def suspend(name: str, suspended: bool) -> None:
            if name in nodes and nodes[name].suspended != suspended:
                self.post(Suspended(name, suspended))

        return Desk(
            self._record.id,
            {node.name: node.allocation for node in nodes.values() if node.allocation},
            ask,
            notice,
            lose=lambda name, reason: self.post(Lost(name, None, reason)),
            note=lambda kind, message: self.post(Noted(kind, message)),
            is_leaving=lambda name: name not in nodes or not nodes[name].staying,
            recall=lambda name, ends_at, reason: self.post(Recalled(name, ends_at, reason)),
            folder=self.writer.folder,
            cost=lambda: self._view.cost,
            set_aside=self.state.set_aside,
            suspend=suspend,
            charge=lambda dollars: self.post(Charged(dollars)),
        )

    def _take(self, turn: Turn) -> None:
        self._turns.append(turn)
        self._undecided = False
        if self._alarm:
            self._alarm.cancel()
        if turn.wake_at is not None:
            delay = turn.wake_at - time.time()
            self._alarm = asyncio.get_running_loop().call_later(delay, self.post, Tick())

    def _act(self) -> None:
        if self.ended.done():
            return
        try:
            if self._undecided:
                self._take(scheduler.on_event(self.state, Tick(), time.time()))
            self._store()
            if self.state.debug:
                debug.log_to(self._debug_log)
            effects, self._effects = self._effects, []
            for effect in effects:
                self._start(effect)
            self.fleet.command(self._orders.for_nodes(self.state))
            self._view = snapshot_of(self.state)
            self.monitor.notice_failures()
            events = [effect for effect in effects if isinstance(effect, TimelineEvent)]
            for runtime in self.runtimes:
                runtime.decided(events)
        except Exception as error:
            self._die(error)
        self.version += 1
        self._announce()
        if self.state.stopped and not self.ended.done():
            self.ended.set_result(None)

    def _store(self) -> None:
        if not self._turns:
            return
        effects = [effect for turn in self._turns for effect in turn.effects]
        self._turns, self._effects = [], self._effects + effects
        self._to_archive += [effect.job for effect in effects if isinstance(effect, Archive)]
        with self.recorder.tolerating_full_disk():
            for job in self.state.jobs:
                if job.id > self._jobs_stored:
                    self.writer.add_job(job.id, job.spec)
                    self._jobs_stored = job.id
            for effect in effects:
                if isinstance(effect, TimelineEvent):
                    self.writer.add_event(effect)
                elif isinstance(effect, RecordNodes):
                    nodes = filter(None, map(self.state.nodes.get, effect.nodes))
                    self.writer.add_job_nodes(node_view(node, effect.job) for node in nodes)
            # Clients find jobs by their position, so no state is stored ahead of the archive.
            while self._to_archive:
                self.writer.archive_job(self._to_archive[0])
                del self._to_archive[0]
            self.writer.save_state(self._rows.changes(self.state))
        self.recorder.commit()
        if self._flushed != (counters := self.state.counters):
            self._flushed = counters
            takeover.flush_decisions(self._folder.path)

    def _start(self, effect: Effect) -> None:
        _log.debug("%s", effect)
        match effect:
            case Allocate(node):
                self.fleet.allocate(self.state.nodes[node])
            case Boot(node, boot):
                self.fleet.boot(self.state.nodes[node], boot)
            case Release(node, keep_files):
                self.fleet.release(self.state.nodes[node], keep_files)
            case StartTransfer(number, task):
                self._file_tasks.start(number, task)
            case CancelTransfer(number):
                self._file_tasks.cancel(number)
            case RemoveCheckpoints(job):
                self._file_tasks.remove_checkpoints(job)
            case AnnounceCheckpoints(job):
                self._file_tasks.announce_checkpoints(job)
            case Archive(view):
                self._archived.append((self.version + 1, view))

    def _on_news(self, first_step: bool) -> None:
        if first_step:
            self.post(Tick())
        else:
            self._announce()

    def _on_runtime_record(self, record: RuntimeData) -> None:
        self.runtimes[record.runtime].hear(record)

    def _ask_stacks(self, node: str, question: AskStacks) -> bool:
        return self.fleet.ask(node, question)

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _die(self, error: BaseException) -> None:
        if not self.ended.done():
            self.ended.set_exception(error)
