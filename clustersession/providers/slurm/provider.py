"""Keeps the session's Slurm jobs matched to its nodes.

Each poll asks Slurm what there is, and then submits, shrinks or cancels toward what is needed.
Our jobs are known by their names, so one whose sbatch timed out, or that an earlier controller
submitted, is found like any other.
"""

import asyncio
import re
import secrets
import time
from dataclasses import dataclass

from clustersession.model.errors import Hopeless
from clustersession.model.specs import Allocation, Term
from clustersession.providers import Desk, TransientError
from clustersession.providers.polling import Poller
from clustersession.providers.slurm import commands
from clustersession.providers.slurm.commands import SlurmJob
from clustersession.providers.subprocess_link import SubprocessLink

_POLL_SECONDS = (0.1, 20.0)
_SUBMITTED_SECONDS = 30.0  # for a job that sbatch has accepted to show in the queue
_CLOSE_SECONDS = 30.0
_QUEUED = ("PENDING", "CONFIGURING", "REQUEUE_HOLD", "REQUEUED")
_ENDINGS = {
    "TIMEOUT": "reached its time limit",
    "DEADLINE": "passed its deadline",
    "PREEMPTED": "was preempted",
    "CANCELLED": "was cancelled",
    "NODE_FAIL": "ended with a node's failure",
    "BOOT_FAIL": "could not boot its nodes",
    "OUT_OF_MEMORY": "ran out of memory",
    "FAILED": "failed",
    "COMPLETED": "has ended",
    "COMPLETING": "is ending",
}
_NEVER_STARTS = re.compile("PartitionTimeLimit|PartitionConfig|Max.*Per(Job|Node)")


@dataclass(frozen=True)
class SlurmRequest:
    flags: tuple[str, ...]
    job_per_node: bool
    borrowed: str | None  # a job that the user already has, and that we never change
    renew: bool | float
    margin: float | None

    def term(self, job: SlurmJob) -> Term | None:
        if job.ends_at is None or job.seconds is None:
            return None
        margin = min(max(job.seconds / 20, 15.0), 300.0) if self.margin is None else self.margin
        lead = max(job.seconds / 4, 2.5 * margin) if self.renew is True else self.renew
        renew_at = job.ends_at - min(lead, job.seconds * 2 / 3) if self.renew else None
        return Term(job.ends_at, job.seconds, min(margin, job.seconds / 2), renew_at)


class SlurmProvider:
    def __init__(self, session: str, request: SlurmRequest, desk: Desk) -> None:
        self._request, self._desk = request, desk
        self._prefix = f"cs-{session}-{desk.session_id}-"
        self._held = dict(desk.held)
        self._waiting: dict[str, asyncio.Future[Allocation]] = {}
        self._clusters = {each.handle.partition(";")[2] for each in desk.held.values()} or {""}
        self._jobs: dict[str, SlurmJob] = {}  # live ones, by handle
        self._unlisted: dict[str, tuple[int, float]] = {}  # by name: nodes, and when submitted
        self._unresponsive: set[tuple[str, str]] = set()  # a job's hosts that stopped answering
        self._kept: dict[tuple[str, str], str] = {}  # its hosts that it cannot give back, and why
        self._inherited: list[str] | None = None  # sbatch flags, copied from the borrowed job
        self._has_polled = False
        self._has_granted = bool(desk.held)
        self._poller = Poller(self._poll, self._failed, *_POLL_SECONDS)

    async def allocate(self, node: str) -> Allocation:
        granted = self._waiting[node] = asyncio.Future[Allocation]()
        self._poller.hurry()
        try:
            return await granted
        finally:
            self._waiting.pop(node, None)

    async def open(self, allocation: Allocation) -> SubprocessLink:
        job = self._jobs.get(allocation.handle)
        if self._has_polled and not (
            job and job.state != "COMPLETING" and allocation.host in job.hosts
        ):
            raise Hopeless("its allocation is over")
        return await commands.open_step(allocation.handle, allocation.host, allocation.cpus)

    def doubt(self) -> asyncio.Future[None]:
        self._poller.hurry()
        return self._poller.next_poll()

    async def release(self, node: str, clean: bool) -> str | None:
        allocation = self._held.pop(node, None)
        place = (allocation.handle, allocation.host) if allocation else ("", "")
        if not clean:
            self._unresponsive.add(place)
        await self._poller.poll_now()
        if self._poller.problem:
            return f"Slurm may not know yet ({self._poller.problem})"
        taken_again = any((each.handle, each.host) == place for each in self._held.values())
        others = [n for n, each in self._held.items() if each.handle == place[0]]
        if place not in self._kept or taken_again or all(map(self._desk.is_leaving, others)):
            return None
        return self._kept[place]

    async def close(self) -> None:
        """Returns when our jobs have left the queue."""
        give_up = time.monotonic() + _CLOSE_SECONDS
        if not self._has_polled:  # An earlier controller may have left some.
            await self._poller.poll_now()
        while (
            self._unlisted or self._poller.problem or self._own_jobs()
        ) and time.monotonic() < give_up:
            await self._poller.next_poll()
        await self._poller.close()

    async def _poll(self) -> None:
        await self._read_queue()
        await self._grant()
        await self._return_spare_hosts()
        await self._match_queue()

    def _failed(self, error: Exception) -> None:
        for node, granted in self._waiting_nodes():
            if isinstance(error, TransientError):
                self._desk.notice(node, f"trying again ({error})", None)
            else:
                granted.set_exception(Hopeless(str(error)))

    async def _read_queue(self) -> None:
        listed = [job for each in self._clusters for job in await commands.list_jobs(each)]
        borrowed = self._request.borrowed
        ours = {j.handle: j for j in listed if j.name.startswith(self._prefix) or j.id == borrowed}
        self._has_polled = True
        before, names = self._jobs, {job.name for job in ours.values()}
        self._jobs = {
            h: j for h, j in ours.items() if j.state not in _ENDINGS.keys() - {"COMPLETING"}
        }
        awaited = {job.name for job in before.values() if job.state in _QUEUED} | {*self._unlisted}
        self._unlisted = {
            name: (nodes, since)
            for name, (nodes, since) in self._unlisted.items()
            if name not in names and time.monotonic() - since < _SUBMITTED_SECONDS
        }
        for node, allocation in list(self._held.items()):
            self._review(node, allocation, ours.get(allocation.handle))
        for job in ours.values():
            if job.name in awaited and job.state in _ENDINGS:
                raise Hopeless(f"its Slurm job {job.id} {_ENDINGS[job.state]} before it was used")
        if borrowed and not self._has_granted and self._waiting_nodes() and not self._jobs:
            raise Hopeless(f"you have no Slurm job {borrowed} that is running or queued")

    def _review(self, node: str, allocation: Allocation, job: SlurmJob | None) -> None:
        number = allocation.handle.partition(";")[0]
        if job is None or job.state in _ENDINGS or job.state in _QUEUED:
            what = _ENDINGS.get(job.state, "was requeued") if job else "has ended"
            self._desk.lose(node, f"its Slurm job {number} {what}")
        elif job.state == "RUNNING" and allocation.host not in job.hosts:
            self._desk.lose(node, f"Slurm has taken it out of job {number}")
        else:
            self._desk.notice(node, "", self._request.term(job))

    async def _grant(self) -> None:
        for job in self._running():
            if self._request.borrowed and self._inherited is None:
                self._inherited = await commands.flags_like(job)
            if not (self._waiting_nodes() and self._usable_hosts(job)):
                continue
            shares = await commands.shares(job)
            for (node, granted), host in zip(
                self._waiting_nodes(), self._usable_hosts(job), strict=False
            ):
                share = shares.get(host, commands.HostResources(None, None))
                allocation = self._held[node] = Allocation(
                    host,
                    env={"CUDA_VISIBLE_DEVICES": ""} if share.gpus == 0 else {},
                    cpus=share.cpus,
                    gpus=share.gpus,
                    memory=share.memory,
                    handle=job.handle,
                    needs_holder=True,
                )
                self._has_granted = True
                granted.set_result(allocation)
                self._desk.notice(node, "", self._request.term(job))

    async def _return_spare_hosts(self) -> None:
        for job in self._running():
            spare = self._spare_hosts(job)
            if job.id == self._request.borrowed:
                why = f"stays in your own Slurm job {job.id}"
                self._kept.update({(job.handle, host): f"{host} {why}" for host in spare})
            elif len(spare) == len(job.hosts):
                await commands.cancel(job)
            else:
                await self._shrink(job, [h for h in spare if (job.handle, h) not in self._kept])

    async def _shrink(self, job: SlurmJob, leaving: list[str]) -> None:
        """The host that runs the batch script can never go, and must not hold the others back."""
        others = [n for n, each in self._held.items() if each.handle == job.handle]
        if not leaving or all(map(self._desk.is_leaving, others)):
            return
        going = [host for host in leaving if host != job.hosts[0]]
        refusals = {job.hosts[0]: "it runs the job's batch script"}
        try:
            if going:
                staying = [host for host in job.hosts if host not in going]
                await commands.shrink(job, staying)
        except Hopeless as error:
            refusals.update(dict.fromkeys(going, f"Slurm would not shrink the job ({error})"))
        for host in refusals.keys() & set(leaving):
            self._kept[job.handle, host] = (
                f"{host} stays in Slurm job {job.id} until that job's other nodes are released, "
                f"since {refusals[host]}. With job_per_node=True, each node goes back at once"
            )

    async def _match_queue(self) -> None:
        queued = [job for job in self._jobs.values() if job.state in _QUEUED]
        waiting = [node for node, _ in self._waiting_nodes()]
        for job in sorted(queued, key=lambda job: int(job.id)):
            served, waiting = waiting[: job.nodes], waiting[job.nodes :]
            if job.id != self._request.borrowed:
                await self._fit(job, len(served))
            start = f", expected to start at {job.start}" if job.start else ""
            reason = _reason_in_words(job.reason)
            aside = ", ".join(self._desk.set_aside)
            without = f", and cannot use {aside} (set aside for failing)" if aside else ""
            for node in served:
                detail = f"Slurm job {job.id} is queued{reason}{start}{without}"
                self._desk.notice(node, detail, None)
        if self._inherited is None and any(job.id == self._request.borrowed for job in queued):
            return  # More nodes are modelled on that job, whose size is known once it runs.
        missing = len(waiting) - sum(nodes for nodes, _ in self._unlisted.values())
        if self._request.job_per_node:
            for _ in range(missing):
                await self._submit(1)
        elif missing > 0:
            await self._submit(missing)

    async def _fit(self, job: SlurmJob, needed: int) -> None:
        """A job that is too large is submitted anew: made smaller in place, it may never start."""
        never_starts = bool(_NEVER_STARTS.search(job.reason))
        if needed >= job.nodes and not never_starts:
            return
        await commands.cancel(job)
        del self._jobs[job.handle]
        if never_starts:
            raise Hopeless(
                f"Slurm would never start its job ({job.reason}), since it is over a limit; "
                "ask for less time, or fewer nodes or resources. `sinfo -l` shows the limits"
            )
        self._poller.hurry()

    async def _submit(self, nodes: int) -> None:
        name = self._prefix + secrets.token_hex(2)
        self._unlisted[name] = (nodes, time.monotonic())
        try:
            self._clusters.add(await commands.submit(name, nodes, self._flags()))
        except Hopeless:
            del self._unlisted[name]
            raise
        self._poller.hurry()

    def _flags(self) -> list[str]:
        given = " ".join(self._request.flags).replace("--gpus", "--gres")
        kept = (flag for flag in self._inherited or () if flag.partition("=")[0] not in given)
        flags = [*kept, *self._request.flags]
        if not self._desk.set_aside:
            return flags
        own = re.findall(r"(?:^| )(?:--exclude[= ]|-x ?)(\S+)", given)  # the last flag wins
        return [*flags, f"--exclude={','.join([*own, *self._desk.set_aside])}"]

    def _waiting_nodes(self) -> list[tuple[str, asyncio.Future[Allocation]]]:
        return [(node, granted) for node, granted in self._waiting.items() if not granted.done()]

    def _running(self) -> list[SlurmJob]:
        return [job for job in self._jobs.values() if job.state == "RUNNING"]

    def _own_jobs(self) -> list[SlurmJob]:
        return [job for job in self._jobs.values() if job.id != self._request.borrowed]

    def _spare_hosts(self, job: SlurmJob) -> list[str]:
        held = {each.host for each in self._held.values() if each.handle == job.handle}
        return [host for host in job.hosts if host not in held]

    def _usable_hosts(self, job: SlurmJob) -> list[str]:
        term = self._request.term(job)
        if term and time.time() > (term.renew_at or term.ends_at - term.margin) - 1:
            return []
        wanted = (host for host in self._spare_hosts(job) if host not in self._desk.set_aside)
        return [host for host in wanted if (job.handle, host) not in self._unresponsive]


def _reason_in_words(reason: str) -> str:
    """Slurm gives a code such as Priority, a sentence, or None."""
    if reason == "None":
        return ""
    return f" ({reason})" if " " in reason else f" for {reason}"
