"""Keeps an elastic loop's checkpoints where they outlive its nodes, and hands them back."""

import asyncio
import os
import shutil
from pathlib import PurePath

from clustersession.controller.folders import Folders
from clustersession.files import checkpoints, sharded_checkpoints
from clustersession.files.hosts import Location, RemoteHost, local
from clustersession.model import checkpoint_names
from clustersession.model.checkpoint_names import (
    KEPT,
    CheckpointName,
    has_all_shards,
    read_name,
    run_id,
)
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.model.paths import is_outside
from clustersession.scheduler.files_state import BackUpCheckpoint, Collect, RestoreCheckpoint
from clustersession.scheduler.state import State

_Task = BackUpCheckpoint | Collect | RestoreCheckpoint
_PEER_SECONDS = 10.0


class CheckpointBackup:
    def __init__(self, state: State, folders: Folders, session_id: str) -> None:
        self._state, self._folders, self._session_id = state, folders, session_id

    async def back_up(self, task: BackUpCheckpoint | Collect) -> int | None:
        """The steps in the node's newest checkpoint, unless a newer one is safe already."""
        async with self._folders.connect(task.node) as host:
            there = await self._on_node(task, task.node, host)
            if not _is_sessions(task):
                return await self._back_up_run(task, there, run_id(self._session_id, task.job))
            saved, job = None, self._state.job(task.job)
            if job and job.elastic and (job.elastic.keeps or not job.outcome):
                for run in sorted(await checkpoints.list_runs(there), key=lambda r: (len(r), r)):
                    saved = await self._back_up_run(task, there, run)  # the last loop's counts
            if isinstance(task, Collect) and task.ended:
                await checkpoints.remove_all(there)
            return saved

    async def restore(self, task: RestoreCheckpoint) -> None:
        home, run = self._home(task), run_id(self._session_id, task.job)
        for each in await checkpoints.list_runs(home) if _is_sessions(task) else [run]:
            async with self._folders.connect(task.node) as host:
                there = await self._on_node(task, task.node, host)
                await checkpoints.restore(home, there, each, f"{run}-{task.node}")

    async def remove(self, job: int) -> None:
        for folder in self._sessions_folders(job):
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    def find_kept(self, job: int) -> tuple[str, int] | None:
        """The folder and the steps of the newest checkpoint that the session has for the job."""
        for folder in self._sessions_folders(job):
            with log_and_ignore(OSError):
                if names := list(filter(None, map(read_name, os.listdir(folder)))):
                    return folder, max(names).step
        return None

    def _sessions_folders(self, job: int) -> list[str]:
        folders = [self._kept_in(job)]
        if record := self._state.job(job):
            name = checkpoint_names.folder_in_workdir(run_id(self._session_id, job))
            folders.append(os.path.join(record.spec.program.folder, name))
        return folders

    async def _back_up_run(self, task: _Task, there: Location, run: str) -> int | None:
        if sharded := await sharded_checkpoints.newest_written(there, run):
            return await self._back_up_shards(task, there, *sharded)
        home, own = self._home(task), await checkpoints.list_own(there, run)
        newest = max(own, default=None)
        if newest is None or any(kept > newest for kept in await checkpoints.list_own(home, run)):
            return None
        if not _is_sessions(task) and await self._is_on_another_host(task, newest):
            return newest.step
        owner, keep = f"{run}-{task.node}-{type(task).__name__}", 1 if _is_sessions(task) else KEPT
        is_safe = await checkpoints.back_up(there, home, newest, own[newest], owner, keep)
        return newest.step if is_safe else None

    async def _back_up_shards(
        self, task: _Task, there: Location, name: CheckpointName, files: sharded_checkpoints.Files
    ) -> int | None:
        """The checkpoint is safe once the last of its nodes has got here."""
        home, is_shared = self._home(task), has_all_shards(files) and not _is_sessions(task)
        safe = await sharded_checkpoints.list_whole(home)
        if any(kept.job == name.job and kept > name for kept in safe):
            return None
        if is_shared and await self._is_on_another_host(task, name):
            return name.step
        owner = f"{name.job}-{task.node}-{type(task).__name__}"
        await sharded_checkpoints.copy(there, home, name, files, owner)
        kept = await sharded_checkpoints.prune(home, name.job, 1 if _is_sessions(task) else KEPT)
        return name.step if name in kept else None

    async def _is_on_another_host(self, task: _Task, name: CheckpointName) -> bool:
        """Whether a second host sees the file, as on a scratch disk that the nodes share."""
        host = self._folders.allocation_of(task.node).host
        peers = (node for node in self._state.nodes.values() if node.usable and not node.silent)
        peer = next((n.name for n in peers if n.allocation and n.allocation.host != host), None)

        # Every node has a distributed checkpoint's folder, and only one has its metadata.
        file = f"{name}/{checkpoint_names.METADATA}" if name.is_sharded else str(name)

        async def has_it(peer: str) -> bool:
            async with self._folders.connect(peer, nested=True) as link:
                return bool(await (await self._on_node(task, peer, link)).stat(file))

        if peer and is_outside(task.checkpoints):
            with log_and_ignore(ClusterError, asyncio.TimeoutError):
                return await asyncio.wait_for(has_it(peer), _PEER_SECONDS)
        return False

    async def _on_node(self, task: _Task, node: str, host: RemoteHost) -> Location:
        return await self._folders.locate(node, host, task.folder) / task.checkpoints

    def _home(self, task: _Task) -> Location:
        if _is_sessions(task):
            return local(self._kept_in(task.job))
        return local(checkpoints.backup_folder(task.folder, task.checkpoints))

    def _kept_in(self, job: int) -> str:
        above = checkpoint_names.session_folder(str(self._folders.session_folder), self._session_id)
        return checkpoint_names.job_folder(above, job)


def _is_sessions(task: _Task) -> bool:
    """Whether they are the session's own, of a loop that names no folder."""
    return PurePath(task.checkpoints).parent.name == checkpoint_names.NODE_FOLDER
