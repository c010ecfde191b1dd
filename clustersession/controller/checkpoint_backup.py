"""Keeps an elastic loop's checkpoints where they outlive its nodes, and hands them back."""

import asyncio
import os
from pathlib import Path

from clustersession.controller.folders import Folders
from clustersession.files.outputs import home_of, is_outside
from clustersession.files.places import FarHand, Place, copy, here
from clustersession.model.checkpoint_names import KEPT, PATTERN, CheckpointName, read_name, run_id
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.protocol.operations import Entry
from clustersession.scheduler.state import JobRecord, Node, State

_LOOK_SECONDS = 10.0


class CheckpointBackup:
    def __init__(self, state: State, folders: Folders, session_id: str) -> None:
        self._state, self._folders, self._session_id = state, folders, session_id
        self._safe: dict[tuple[int, str], CheckpointName] = {}  # the newest, by job and folder
        self._turn = asyncio.Lock()  # so that a restore comes after the rescues before it

    def is_needless(self, node: Node, job: JobRecord) -> bool:
        shared = self._folders.known_shared(node, job.spec.program.folder)
        return not _folder_of(job) or (shared and not is_outside(_folder_of(job)))

    async def rescue(self, node: Node, job: JobRecord) -> int | None:
        """The steps in the node's newest checkpoint, if that has only now become safe."""
        async with self._turn, self._folders.hand(node) as hand:
            there, home = await self._there(node, hand, job), self._home(job)
            own = self._own(job, await there.survey(PATTERN))
            newest, key = max(own, default=None), (job.id, home.root)
            if newest is None or (key in self._safe and newest <= self._safe[key]):
                return None
            if not await self._is_on_another_host(node, job, own[newest]):
                if await copy(there, home, [own[newest]]):
                    for old in sorted(self._own(job, await home.survey(PATTERN)))[:-KEPT]:
                        Path(home.root, str(old)).unlink(missing_ok=True)
                if not await home.look(str(newest)):  # a newer one has taken its place there
                    return None
            self._safe[key] = newest
            return newest.step

    async def restore(self, node: Node, job: JobRecord) -> None:
        """The job's own newest, or else another job's, for the loop to accept or refuse."""
        async with self._turn:
            kept = await self._home(job).survey(PATTERN)
            if own := self._own(job, kept):
                kept = (own[max(own)],)
            if kept:
                async with self._folders.hand(node) as hand:
                    latest = max(kept, key=lambda entry: entry.changed)
                    await copy(self._home(job), await self._there(node, hand, job), [latest])

    async def _is_on_another_host(self, node: Node, job: JobRecord, entry: Entry) -> bool:
        """As on a scratch disk that the nodes share, and this machine does not."""
        host = node.allocation and node.allocation.host
        peers = (n for n in self._state.nodes.values() if n.usable and not n.silent)
        other = next((n for n in peers if n.allocation and n.allocation.host != host), None)

        async def has_it(other: Node) -> bool:
            async with self._folders.hand(other) as hand:
                return bool(await (await self._there(other, hand, job)).look(entry.path))

        if other and is_outside(_folder_of(job)):
            with log_and_ignore(ClusterError, asyncio.TimeoutError):
                return await asyncio.wait_for(has_it(other), _LOOK_SECONDS)
        return False

    async def _there(self, node: Node, hand: FarHand, job: JobRecord) -> Place:
        return await self._folders.place(node, hand, job.spec.program.folder) / _folder_of(job)

    def _home(self, job: JobRecord) -> Place:
        folder, place = job.spec.program.folder, _folder_of(job)
        if not is_outside(place):
            return here(folder) / place
        return home_of(folder, os.path.dirname(place)) / os.path.basename(place)

    def _own(self, job: JobRecord, entries: tuple[Entry, ...]) -> dict[CheckpointName, Entry]:
        named = ((read_name(entry.path), entry) for entry in entries)
        return {n: entry for n, entry in named if n and n.job == run_id(self._session_id, job.id)}


def _folder_of(job: JobRecord) -> str:
    return job.elastic.checkpoints if job.elastic else ""
