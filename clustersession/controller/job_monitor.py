"""Watches the running job for hangs, stragglers and coming trouble, and tells the scheduler."""

import asyncio
import itertools
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from clustersession.diagnosis.concerns import Concerns
from clustersession.diagnosis.hangs import HangWatch
from clustersession.diagnosis.stragglers import StragglerWatch
from clustersession.model.debug import log_and_ignore
from clustersession.model.orders import Label
from clustersession.model.records import Output, Pressure, Report, StackReply
from clustersession.model.snapshot import Diagnosis, RankView, Snapshot
from clustersession.model.stacks import Stack
from clustersession.model.status import Split
from clustersession.protocol.agent import AskStacks
from clustersession.scheduler.events import Alarmed, Calmed, Event, Inspected, Noted
from clustersession.scheduler.state import JobRecord, State

_ANSWER_SECONDS = 5.0
_BUSY_PERCENT = 10.0
_HEARD_BYTES = 4000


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


class JobMonitor:
    def __init__(
        self, state: State, post: Callable[[Event], None], ask: Callable[[str, AskStacks], bool]
    ) -> None:
        self._state, self._post, self._ask = state, post, ask
        self._watch: _Watch | None = None
        self._told: dict[tuple[int, str], str] = {}  # concerns, by job and kind
        self._numbers = itertools.count(time.time_ns())  # none that an earlier controller used
        self._answers: dict[tuple[int, str], asyncio.Future[StackReply]] = {}
        self._looking: asyncio.Task[None] | None = None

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
        watch = self._watch
        is_watched = watch and (watch.job, watch.attempt) == (rank.job, rank.attempt)
        return watch.stragglers.usual.get(rank.rank) if watch and is_watched else None

    def tick(self, snapshot: Snapshot) -> None:
        job, now = self._state.current_job, time.monotonic()
        if job is None or job.outcome or (watch := self._of(job.id)) is None:
            return
        ranks = [rank for rank in snapshot.ranks if rank.job == job.id]
        silent = any(node.state == "unreachable" for node in snapshot.nodes)
        if snapshot.jobs[job.id - 1].state != "running" or silent:
            watch.hangs = HangWatch(now, job.spec.hang_timeout)
        else:
            watch.concerns.review(ranks, now)
        lines, watch.lines = watch.lines, {}
        servers = self._servers()
        for label, text in ((k, v) for k, v in lines.items() if k.rank not in servers):
            watch.hangs.heard(label.rank, text.decode(errors="replace").splitlines()[-3:], now)
        watch.stragglers.review({rank.rank: rank.node for rank in ranks}, now)
        if watch.hangs.wants_stacks(now) and self._is_free:
            deciding = [rank for rank in ranks if rank.rank not in servers]
            self._looking = asyncio.create_task(self._look(job, watch, deciding))
        self._tell(job, watch)

    def notice_failures(self) -> None:
        """The ranks that are left may show what those that failed were waiting for."""
        job, workers = self._state.current_job, self._state.active_workers()
        if job and not job.outcome and not job.elastic and any(w.failed_at for w in workers):
            watch, left = self._of(job.id), {worker.node for worker in workers if worker.alive}
            if watch and left and not watch.inspected:
                watch.inspected = True
                self._looking = asyncio.create_task(self._inspect(watch, left))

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
        stacks = await self._ask_around(job, {rank.node for rank in ranks})
        heard = {stack.node for stack in stacks}
        absence = "Its node does not answer."
        unheard = (rank for rank in ranks if rank.node not in heard)
        seated = {(rank.node, rank.pid) for rank in ranks}
        own = (stack for stack in stacks if (stack.node, stack.pid) in seated)
        return (*own, *(Stack(r.rank, r.role, absence=absence, node=r.node) for r in unheard))

    @property
    def _is_free(self) -> bool:
        return self._looking is None or self._looking.done()

    def _servers(self) -> set[int]:
        """Ranks that wait by nature, and whose output is no progress. A chief's workers do work."""
        places = (worker.place for worker in self._state.active_workers())
        return {p.seat.rank for p in places if p.kind == "server" and "worker" not in p.role}

    def _of(self, number: int) -> _Watch | None:
        job, watch = self._state.current_job, self._watch
        if job is None or job.id != number or not job.attempt:
            return None
        if watch is None or (watch.job, watch.attempt) != (job.id, job.attempt):
            now = time.monotonic()
            hangs = HangWatch(now, job.spec.hang_timeout)
            self._watch = watch = _Watch(job.id, job.attempt, hangs, StragglerWatch(now))
        return watch

    async def _look(self, job: JobRecord, watch: _Watch, ranks: list[RankView]) -> None:
        hangs = watch.hangs
        stacks, now = await self.stacks_of(job.id, ranks), time.monotonic()
        if watch is not self._watch or hangs is not watch.hangs:
            return
        loads = ((r.rank, max(r.load.cpu_percent or 0, r.load.gpu_percent or 0)) for r in ranks)
        hang = hangs.saw(stacks, {rank for rank, load in loads if load >= _BUSY_PERCENT}, now)
        if hang:
            watch.hang, watch.hang_at = hang, now
            overdue = hangs.quiet_for(now) >= (job.spec.hang_timeout or float("inf"))
            self._post(Alarmed(watch.job, watch.attempt, hang, overdue))

    async def _inspect(self, watch: _Watch, nodes: set[str]) -> None:
        self._post(Inspected(watch.job, watch.attempt, await self._ask_around(watch.job, nodes)))

    def _tell(self, job: JobRecord, watch: _Watch) -> None:
        now = time.monotonic()
        if watch.hangs.quiet_for(now) < now - watch.hang_at:
            watch.hang = None
        if (alarm := watch.hang or watch.stragglers.diagnosis) != job.alarm:
            self._post(Alarmed(watch.job, watch.attempt, alarm))
        self._tell_of_new(watch)
        for number, kind in list(self._told):
            if number != job.id or kind not in watch.concerns.current:
                self._post(Calmed(number, self._told.pop((number, kind))))

    def _tell_of_new(self, watch: _Watch) -> None:
        for kind, sentence in watch.concerns.current.items():
            if (watch.job, kind) not in self._told:
                self._told[watch.job, kind] = sentence
                self._post(Noted(kind, sentence, job=watch.job, warning=True))
