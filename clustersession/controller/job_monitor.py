"""Watches each running job for hangs, stragglers and coming trouble, and tells the scheduler."""

import asyncio
import itertools
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from clustersession.diagnosis import errors, launch, survived
from clustersession.diagnosis.concerns import Concerns
from clustersession.diagnosis.hangs import HangWatch
from clustersession.diagnosis.stragglers import StragglerWatch
from clustersession.files.left_out import find_missing
from clustersession.host.tasks import TaskOwner
from clustersession.model.debug import log_and_ignore
from clustersession.model.evidence import MissingFile, RankFacts
from clustersession.model.orders import Label
from clustersession.model.records import Output, Pressure, Report, StackReply
from clustersession.model.snapshot import Diagnosis, RankView, Snapshot
from clustersession.model.stacks import FINISHED, Stack
from clustersession.model.status import Split
from clustersession.protocol.agent import AskStacks
from clustersession.scheduler.attempts import outcome_of
from clustersession.scheduler.events import Alarmed, Calmed, Event, FileMissed, Inspected, Noted
from clustersession.scheduler.state import JobRecord, State, WorkerRecord

_ANSWER_SECONDS = 5.0
_BUSY_PERCENT = 10.0
_HEARD_BYTES = 4000
_MOST_SEARCHES = 16


@dataclass
class _Watch:
    """What the monitor knows about one attempt."""

    job: int
    attempt: int
    hangs: HangWatch
    stragglers: StragglerWatch
    concerns: Concerns = field(default_factory=Concerns)
    lines: dict[Label, bytes] = field(default_factory=dict)  # each process's last, this second
    hang: Diagnosis | None = None
    hang_at: float = 0.0
    inspected: bool = False
    searched: set[int] = field(default_factory=set)  # workers, for files that they missed
    looking: asyncio.Task[None] | None = None


class JobMonitor:
    def __init__(
        self, state: State, post: Callable[[Event], None], ask: Callable[[str, AskStacks], bool]
    ) -> None:
        self._state, self._post, self._ask = state, post, ask
        self._watches: dict[int, _Watch] = {}  # by job
        self._told: dict[tuple[int, str], str] = {}  # concerns, by job and kind
        self._numbers = itertools.count(time.time_ns())  # none that an earlier controller used
        self._answers: dict[tuple[int, str], asyncio.Future[StackReply]] = {}
        self._searches = TaskOwner()

    def saw_output(self, output: Output) -> None:
        if watch := self._of(output.label.job):
            text = output.lines[-_HEARD_BYTES:] + (output.unfinished and output.unfinished + b"\n")
            watch.lines[output.label] = (watch.lines.get(output.label, b"") + text)[-_HEARD_BYTES:]

    def saw_report(self, job: int, report: Report) -> None:
        if watch := self._of(job):
            watch.hangs.reported(time.monotonic())
            watch.concerns.reported(report)
            self._tell_of_new(watch)
            if report.split and report.attempt == watch.attempt:
                watch.stragglers.add(report.rank, report.split)

    def saw(self, node: str, record: Pressure | StackReply) -> None:
        if isinstance(record, StackReply):
            if answer := self._answers.pop((record.id, node), None):
                answer.set_result(record)
        elif watch := self._of(record.label.job):
            label = record.label
            watch.concerns.pressed(label.rank, label.role, node, record.memory, time.monotonic())

    def split_of(self, rank: RankView) -> Split | None:
        watch = self._watches.get(rank.job)
        is_watched = watch and watch.attempt == rank.attempt
        return watch.stragglers.usual.get(rank.rank) if watch and is_watched else None

    def tick(self, snapshot: Snapshot) -> None:
        jobs = {job.id: job for job in self._state.running_jobs}
        self._watches = {id: watch for id, watch in self._watches.items() if id in jobs}
        self._told = {key: told for key, told in self._told.items() if key[0] in jobs}
        for job in jobs.values():
            if not job.outcome and (watch := self._of(job.id)):
                self._review(snapshot, job, watch)

    def _review(self, snapshot: Snapshot, job: JobRecord, watch: _Watch) -> None:
        ranks, now = [rank for rank in snapshot.ranks if rank.job == job.id], time.monotonic()
        silent = any(node.state == "unreachable" and node.job == job.id for node in snapshot.nodes)
        if snapshot.jobs[job.id - 1].state != "running" or silent:
            watch.hangs = HangWatch(now, job.spec.hang_timeout)
        else:
            watch.concerns.review(ranks, now)
        lines, watch.lines = watch.lines, {}
        servers = _servers(job)
        for label, text in ((k, v) for k, v in lines.items() if k.rank not in servers):
            watch.hangs.heard(label.rank, text.decode(errors="replace").splitlines()[-3:], now)
        watch.stragglers.review({rank.rank: rank.node for rank in ranks}, now)
        if watch.hangs.wants_stacks(now) and (watch.looking is None or watch.looking.done()):
            deciding = [rank for rank in ranks if rank.rank not in servers]
            watch.looking = asyncio.create_task(self._look(job, watch, deciding))
        self._tell(job, watch)

    def notice_failures(self) -> None:
        """The ranks that are left may show what those that failed were waiting for."""
        for job in self._state.running_jobs:
            workers = job.active_workers()
            self._search_for_missing_files(job, workers)
            if job.outcome or job.elastic or not any(w.failed_at for w in workers):
                continue
            watch, left = self._of(job.id), {worker.node for worker in workers if worker.alive}
            if watch and left and not watch.inspected:
                watch.inspected = True
                watch.looking = asyncio.create_task(self._inspect(watch, left))

    def _search_for_missing_files(self, job: JobRecord, workers: list[WorkerRecord]) -> None:
        async def search(worker: WorkerRecord) -> None:
            status = worker.status
            output = "" if status.facts and status.facts.ending else status.tail
            if file := await self._missing_file(job, worker.node, status.facts, output):
                self._post(FileMissed(job.id, worker.id, file))

        ended = [w for w in workers if w.failed_at or w.status.exit == 0]
        if any(worker.failed_at for worker in ended) and (watch := self._of(job.id)):
            for worker in [w for w in ended if w.id not in watch.searched]:
                if len(watch.searched) < _MOST_SEARCHES:
                    watch.searched.add(worker.id)
                    self._searches.start(search(worker))

    async def _missing_file(
        self, job: JobRecord, node: str, facts: RankFacts | None, output: str = ""
    ) -> MissingFile | None:
        program, files = job.spec.program, self._state.files
        copy = files.nodes[node].paths.get(program.folder) if node in files.nodes else None
        if copy is None or copy == program.folder:
            return None
        record = facts and (facts.ending or survived.telling_error(facts, ()))
        raised = list(errors.unwrapped(record.chain)) if record else []
        sent = [upload.spec.target for upload in files.uploads]
        with log_and_ignore(OSError, ValueError):  # any text can be taken for a path
            return await asyncio.to_thread(find_missing, raised, output, program, copy, sent)
        return None

    async def _ask_around(self, job: int, nodes: Collection[str]) -> tuple[Stack, ...]:
        number, loop = next(self._numbers), asyncio.get_running_loop()
        answers = {n: loop.create_future() for n in nodes if self._ask(n, AskStacks(number, job))}
        self._answers.update({(number, node): answer for node, answer in answers.items()})
        try:
            with log_and_ignore(ValueError):  # there is nobody to ask
                await asyncio.wait(answers.values(), timeout=_ANSWER_SECONDS)
        finally:
            for node in answers:
                self._answers.pop((number, node), None)
        heard = {node: answer.result().stacks for node, answer in answers.items() if answer.done()}
        return tuple(replace(stack, node=node) for node in heard for stack in heard[node])

    async def stacks_of(self, job: int, ranks: Collection[RankView]) -> tuple[Stack, ...]:
        """A stack for each of these ranks, also where its node does not answer."""
        record = self._state.job(job)
        finished = [_finished(w) for w in record.active_workers() if _is_done(w)] if record else []
        ranks = [rank for rank in ranks if rank.rank not in {stack.rank for stack in finished}]
        stacks = await self._ask_around(job, {rank.node for rank in ranks})
        heard = {stack.node for stack in stacks}
        absence = "Its node does not answer."
        unheard = (rank for rank in ranks if rank.node not in heard)
        seated = {(rank.node, rank.pid) for rank in ranks}
        own = (stack for stack in stacks if (stack.node, stack.pid) in seated)
        silent = (Stack(r.rank, r.role, absence=absence, node=r.node) for r in unheard)
        return (*own, *silent, *finished)

    def _of(self, number: int) -> _Watch | None:
        job, watch = self._state.job(number), self._watches.get(number)
        if job is None or job.done or not job.attempt:
            return None
        if watch is None or watch.attempt != job.attempt:
            now = time.monotonic()
            hangs = HangWatch(now, job.spec.hang_timeout)
            self._watches[number] = watch = _Watch(job.id, job.attempt, hangs, StragglerWatch(now))
        return watch

    async def _look(self, job: JobRecord, watch: _Watch, ranks: list[RankView]) -> None:
        hangs = watch.hangs
        stacks, now = await self.stacks_of(job.id, ranks), time.monotonic()
        if watch is not self._watches.get(job.id) or hangs is not watch.hangs:
            return
        if hang := hangs.saw(stacks, busy_ranks(ranks), now):
            for odd in (stack for stack in stacks if stack.rank == hang.rank):
                if file := await self._missing_file(job, odd.node, odd.facts):
                    hang = launch.with_missing_file(hang, file)
            watch.hang, watch.hang_at = hang, now
            overdue = hangs.quiet_for(now) >= (job.spec.hang_timeout or float("inf"))
            self._post(Alarmed(watch.job, watch.attempt, hang, overdue))

    async def _inspect(self, watch: _Watch, nodes: set[str]) -> None:
        self._post(Inspected(watch.job, watch.attempt, await self._ask_around(watch.job, nodes)))

    def _tell(self, job: JobRecord, watch: _Watch) -> None:
        now = time.monotonic()
        if watch.hangs.quiet_for(now) < now - watch.hang_at:
            watch.hang = None
        if (
            alarm := watch.hang or watch.concerns.memory or watch.stragglers.diagnosis
        ) != job.alarm:
            self._post(Alarmed(watch.job, watch.attempt, alarm))
        self._tell_of_new(watch)
        for number, kind in list(self._told):
            if number == job.id and kind not in watch.concerns.current:
                self._post(Calmed(number, self._told.pop((number, kind))))

    def _tell_of_new(self, watch: _Watch) -> None:
        for kind, sentence in watch.concerns.current.items():
            if self._told.get((watch.job, kind)) != sentence:
                self._told[watch.job, kind] = sentence
                self._post(Noted(kind, sentence, job=watch.job, warning=True))


def busy_ranks(ranks: Collection[RankView]) -> set[int]:
    loads = ((r.rank, max(r.load.cpu_percent or 0, r.load.gpu_percent or 0)) for r in ranks)
    return {rank for rank, load in loads if load >= _BUSY_PERCENT}


def _is_done(worker: WorkerRecord) -> bool:
    return worker.place.kind == "rank" and worker.status.exit == 0


def _finished(worker: WorkerRecord) -> Stack:
    rank, facts = outcome_of(worker), replace(worker.status.facts or RankFacts(), finished=True)
    return Stack(rank.rank, rank.role, absence=FINISHED, node=rank.node, facts=facts)


def _servers(job: JobRecord) -> set[int]:
    """Ranks that wait by nature, and whose output is no progress. A chief's workers do work."""
    places = (worker.place for worker in job.active_workers())
    return {p.seat.rank for p in places if p.kind == "server" and "worker" not in p.role}
