"""Gets a job's files to its nodes before its ranks start, and what it made back afterwards."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeVar

from clustersession.controller.checkpoint_backup import CheckpointBackup
from clustersession.controller.folders import Folders
from clustersession.controller.transfers import Transfers
from clustersession.files.outputs import fetch_output, is_outside
from clustersession.files.places import FarHand, FileError, here, sync
from clustersession.model.errors import BadInput, ClusterError
from clustersession.model.orders import NodeOrders, WorkerOrder
from clustersession.model.words import counted
from clustersession.protocol.operations import Entry
from clustersession.scheduler.events import Collected, Event, Noted, Secured, Tick
from clustersession.scheduler.state import JobRecord, Node, State

T = TypeVar("T")
_RETRY_SECONDS = 2.0
_log = logging.getLogger(__name__)


class JobFiles:
    """Each chore is a task that runs once, named by its node, its job and what it is."""

    def __init__(
        self,
        state: State,
        folders: Folders,
        transfers: Transfers,
        backup: CheckpointBackup,
        post: Callable[[Event], None],
    ) -> None:
        self._state, self._folders, self._transfers, self._backup = (
            state,
            folders,
            transfers,
            backup,
        )
        self._post = post
        self._chores: dict[tuple[str, int, str], asyncio.Task[Any]] = {}
        self._listing: tuple[int, asyncio.Future[tuple[Entry, ...]]] | None = None
        self._rescued: dict[str, tuple[int, int]] = {}  # by node: the job, and the steps written
        self._fetching = asyncio.Lock()
        self._fetched: dict[int, dict[str, int]] = {}
        self._made: set[tuple[int, str]] = set()
        self._stranded: dict[str, str] = {}  # nodes whose files could not be fetched, and why

    def gate(self, node: Node, orders: NodeOrders) -> NodeOrders:
        """The orders, with each worker held back until what it needs is there."""
        job = self._state.current_job
        if job is None or not self._state.spec.remote:
            return orders
        self._rescue_if_new(node, job)
        return replace(orders, workers=tuple(self._gated(node, job, w) for w in orders.workers))

    async def collect(self, job: JobRecord) -> None:
        nodes = [node for node in self._state.nodes.values() if self.is_owed_by(node, job)]
        await asyncio.gather(*(self.empty(node, job) for node in nodes))
        for output in job.spec.outputs:
            unseen = (job.id, output) not in self._made and not self._stranded and job.attempt
            if unseen and not await here(job.spec.program.folder).survey(output):
                message = f"Job {job.id} made no {output}, which is among its outputs."
                self._post(Noted("output_missing", message, job=job.id, warning=True))
        self._chores = {name: task for name, task in self._chores.items() if name[1] != job.id}
        self._fetched.pop(job.id, None)
        self._post(Collected(job.id))

    def is_owed_by(self, node: Node, job: JobRecord) -> bool:
        if not self._state.spec.remote or not node.allocation or not job.attempt:
            return False
        shared = self._folders.known_shared(node, job.spec.program.folder)
        outputs = any(is_outside(output) or not shared for output in job.spec.outputs)
        has_worked = bool(node.facts) or node.boot > 1
        return has_worked and (outputs or not self._backup.is_needless(node, job))

    async def empty(self, node: Node, job: JobRecord) -> None:
        """Fetch the outputs and the last checkpoint from a node where the job no longer runs."""
        await asyncio.wait([self._chore(node, job, "empty", lambda: self._empty(node, job))])

    def stranded_on(self, node: Node) -> str | None:
        return self._stranded.get(node.name)

    def forget(self, node: Node) -> None:
        self._stranded.pop(node.name, None)
        for name in [name for name in self._chores if name[0] == node.name]:
            self._chores.pop(name).cancel()

    def _gated(self, node: Node, job: JobRecord, order: WorkerOrder) -> WorkerOrder:
        if order.label.job != job.id:  # an idle Ray, or a cell worker, whose cells bring files
            return order
        if self._folders.known_shared(node, order.program.folder) and not self._transfers.owed_to(
            node
        ):
            return self._with_checkpoint(node, job, order)
        staging = self._chore(
            node, job, "stage", lambda: retry_dropped_links(lambda: self._stage(node, job))
        )
        if not staging.done():
            return replace(order, staging=True)
        if error := staging.exception():
            return replace(order, refusal=str(error))
        order = replace(order, program=replace(order.program, folder=staging.result()))
        return self._with_checkpoint(node, job, order)

    def _with_checkpoint(self, node: Node, job: JobRecord, order: WorkerOrder) -> WorkerOrder:
        """A rank 0 without the state will look for a checkpoint, so its seat waits for that."""
        loop_order = order.loop_order
        if not loop_order or not loop_order.seat or loop_order.seat.rank != 0:
            return order
        if self._state.workers[order.id].holds or self._backup.is_needless(node, job):
            return order
        what = f"restore {loop_order.seat.attempt}"
        restoring = self._chore(node, job, what, lambda: self._restore(node, job))
        return (
            order if restoring.done() else replace(order, loop_order=replace(loop_order, seat=None))
        )

    async def _stage(self, node: Node, job: JobRecord) -> str:
        folder = job.spec.program.folder
        async with self._folders.hand(node) as hand:
            place, stamp = await self._folders.place(node, hand, folder), _stamp(hand, job)
            # With a stamp, an earlier controller did this, and the job may have written since.
            if place.root != folder and not await place.look(stamp):
                copied = await sync(here(folder), place, await self._files_of(job), stamp)
                message = f"{node.name} does not share {folder}, so it has a copy"
                news = f"{counted(copied, 'file')} sent"
                self._post(Noted("synced", f"{message} ({news}).", node.name, job.id))
            for upload in self._transfers.owed_to(node):
                await self._transfers.deliver(node, hand, upload)
            return place.root

    async def _files_of(self, job: JobRecord) -> tuple[Entry, ...]:
        """Listed once, so that what a job brings home does not travel on to its later nodes."""
        from clustersession.files.workdir import list_workdir

        if self._listing is None or self._listing[0] != job.id:
            folder, limit = job.spec.program.folder, self._state.spec.sync_limit
            self._listing = (
                job.id,
                asyncio.ensure_future(asyncio.to_thread(list_workdir, folder, limit)),
            )
        return await asyncio.shield(self._listing[1])

    def _rescue_if_new(self, node: Node, job: JobRecord) -> None:
        steps = job.elastic.written.get(node.name) if job.elastic else None
        if steps is None or self._rescued.get(node.name) == (job.id, steps):
            return
        earlier = self._chores.get((node.name, job.id, "rescue"))
        if earlier is None or earlier.done():
            self._chores.pop((node.name, job.id, "rescue"), None)
            self._rescued[node.name] = (job.id, steps)
            self._chore(node, job, "rescue", lambda: self._rescue(node, job))

    async def _rescue(self, node: Node, job: JobRecord) -> None:
        try:
            await retry_dropped_links(lambda: self._secure(node, job))
        except FileError as error:
            message = f"A checkpoint on {node.name} could not be copied to safety: {error}."
            self._post(Noted("checkpoint_at_risk", message, node.name, job.id, warning=True))

    async def _secure(self, node: Node, job: JobRecord) -> None:
        if self._backup.is_needless(node, job):
            steps = job.elastic.written.get(node.name) if job.elastic else None
        else:
            steps = await self._backup.rescue(node, job)
        if steps is not None:
            self._post(Secured(job.id, steps))

    async def _restore(self, node: Node, job: JobRecord) -> None:
        await asyncio.gather(*self._emptying(), return_exceptions=True)
        try:
            await retry_dropped_links(lambda: self._backup.restore(node, job))
        except FileError as error:
            message = f"The checkpoint could not be copied to {node.name}: {error}."
            self._post(Noted("checkpoint_at_risk", message, node.name, job.id, warning=True))

    def _emptying(self) -> list[Awaitable[Any]]:
        leaving = (task for name, task in self._chores.items() if name[2] in ("rescue", "empty"))
        return [asyncio.shield(task) for task in leaving]

    async def _empty(self, node: Node, job: JobRecord) -> None:
        folder, where = job.spec.program.folder, ""
        try:
            await self._secure(node, job)
            if job.spec.outputs:
                async with self._fetching, self._folders.hand(node) as hand:
                    place, stamp = await self._folders.place(node, hand, folder), _stamp(hand, job)
                    where, synced = f" They are in {place.root} there.", await place.look(stamp)
                    fetched = self._fetched.setdefault(job.id, {})
                    for output in job.spec.outputs:
                        if (synced or is_outside(output)) and await fetch_output(
                            output, place, stamp if synced else None, folder, fetched
                        ):
                            self._made.add((job.id, output))
        except ClusterError as error:
            self._stranded[node.name] = f"job {job.id}'s files could not be fetched ({error})"
            message = f"Job {job.id}'s files could not be fetched from {node.name}: {error}.{where}"
            self._post(Noted("output_stranded", message, node.name, job.id, warning=True))

    def _chore(
        self, node: Node, job: JobRecord, what: str, work: Callable[[], Awaitable[T]]
    ) -> "asyncio.Task[T]":
        name = (node.name, job.id, what)
        if name not in self._chores:
            self._chores[name] = asyncio.ensure_future(work())
            self._chores[name].add_done_callback(self._chore_ended)
        return self._chores[name]

    def _chore_ended(self, task: "asyncio.Task[Any]") -> None:
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, ClusterError | OSError):
            _log.error("A chore crashed.", exc_info=error)
        self._post(Tick())  # so that the orders pass the gate again


async def retry_dropped_links(work: Callable[[], Awaitable[T]]) -> T:
    """Through dropped links. A node that stays away is released, which cancels this."""
    while True:
        try:
            return await work()
        except (FileError, BadInput):
            raise
        except ClusterError:
            await asyncio.sleep(_RETRY_SECONDS)


def _stamp(hand: FarHand, job: JobRecord) -> str:
    return f"{hand.scratch}/.synced-{job.id}"
