"""Carries out the transfers that the scheduler asks for, and tells it how each has ended.

It decides nothing and never tries again. The scheduler does both.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from clustersession.controller.checkpoint_backup import CheckpointBackup
from clustersession.controller.fleet import Fleet
from clustersession.controller.folders import Folders
from clustersession.files import credentials, uploads
from clustersession.files.collecting import Fetched, Selection
from clustersession.files.hosts import FileError, Location, first_few, local
from clustersession.files.synchroniser import HomeListing, Sent
from clustersession.files.unfetched import UnfetchedResults
from clustersession.host.tasks import TaskOwner
from clustersession.model.checkpoint_names import run_id
from clustersession.model.errors import BadInput, ClusterError, Hopeless
from clustersession.model.paths import is_outside
from clustersession.model.sizes import size_in_words
from clustersession.model.words import counted
from clustersession.scheduler.checkpoints import how_to_go_on
from clustersession.scheduler.events import Event, Noted
from clustersession.scheduler.files_state import (
    BackUpCheckpoint,
    Collect,
    Deliver,
    EndProcesses,
    FileTask,
    KeepDisk,
    RestoreCheckpoint,
    Stage,
    TransferDone,
    TransferFailed,
)
from clustersession.scheduler.state import State

_log = logging.getLogger(__name__)


class FileTasks:
    def __init__(
        self,
        state: State,
        session_id: str,
        folders: Folders,
        fleet: Fleet,
        post: Callable[[Event], None],
    ) -> None:
        self._state, self._session_id, self._folders = state, session_id, folders
        self._fleet, self._post = fleet, post
        self._backup = CheckpointBackup(state, folders, session_id)
        self._owner = TaskOwner()
        self._running: dict[int, asyncio.Task[None]] = {}
        self._listings: dict[int, tuple[int, asyncio.Future[HomeListing]]] = {}  # by job
        self._said: set[tuple[int, str]] = set()

    def start(self, id: int, task: FileTask) -> None:
        self._running[id] = self._owner.start(self._run(id, task))

    def cancel(self, id: int) -> None:
        if running := self._running.pop(id, None):
            running.cancel()

    def remove_checkpoints(self, job: int) -> None:
        self._owner.start(self._backup.remove(job))

    def announce_checkpoints(self, job: int) -> None:
        if kept := self._backup.find_kept(job):
            message = f"Job {job} was cut short. {how_to_go_on(*kept)}"
            self._post(Noted("checkpoint_kept", message, job=job))

    async def close(self) -> None:
        self._owner.cancel()
        await self._folders.close()

    async def _run(self, id: int, task: FileTask) -> None:
        outcome: TransferDone | TransferFailed
        before = self._folders.chunks_moved[task.node]
        try:
            outcome = replace(await self._perform(task), id=id)
        except (FileError, BadInput) as error:
            outcome = TransferFailed(id, "file", str(error))
        except Hopeless as error:
            outcome = TransferFailed(id, "gone", str(error))
        except ClusterError as error:
            outcome = TransferFailed(id, "link", str(error))
        except asyncio.TimeoutError:
            outcome = TransferFailed(id, "link", "its host did not answer in time")
        except OSError as error:
            outcome = TransferFailed(id, "file", f"{error.filename or 'a file'}: {error.strerror}")
        except Exception as error:
            _log.exception("A transfer crashed.")
            outcome = TransferFailed(id, "file", repr(error))
        if isinstance(outcome, TransferFailed):
            outcome = replace(outcome, progressed=self._folders.chunks_moved[task.node] > before)
        self._running.pop(id, None)
        self._post(outcome)

    async def _perform(self, task: FileTask) -> TransferDone:
        match task:
            case Stage():
                return TransferDone(path=await self._stage(task))
            case Collect():
                return await self._collect(task)
            case Deliver():
                return TransferDone(fingerprint=await self._deliver(task))
            case BackUpCheckpoint():
                return TransferDone(saved=await self._backup.back_up(task))
            case RestoreCheckpoint():
                await self._backup.restore(task)
            case EndProcesses(node, keep_files):
                await self._end_processes(node, keep_files)
            case KeepDisk(node, keep):
                return TransferDone(disk=await self._fleet.keep_disk(node, keep))
        return TransferDone()

    async def _end_processes(self, node: str, keep_files: bool) -> None:
        allocation = self._folders.allocation_of(node)
        try:
            await self._fleet.end_processes(node, allocation, keep_files)
        except Hopeless:
            # A batch node's have ended with its allocation, and its results may be elsewhere.
            if not allocation.needs_holder:
                raise
        if not keep_files:
            await self._folders.forget(node)

    async def _stage(self, task: Stage) -> str:
        node, folder = task.node, task.folder
        is_shared = self._folders.known_path(node, folder) == folder
        if is_shared and not any(map(is_outside, task.outputs)):
            return folder
        async with self._folders.connect(node) as host:
            copy = await self._folders.locate(node, host, folder)
            if copy.path != folder:
                synchroniser = self._folders.workspace(folder).synchroniser
                sent = await synchroniser.stage(node, copy, self._list(task), task.running)
                self._tell_sent(task, sent)
                if sent.copy_damaged:
                    await self._restore_uploads(node, folder, copy)
            if task.outputs:
                await self._folders.workspace(folder).watch_outputs(node, copy, task.outputs)
            return copy.path

    async def _list(self, task: Stage) -> HomeListing:
        """Once for each version, so that all nodes get the same files."""
        if task.job not in self._listings or self._listings[task.job][0] != task.version:
            running = {job.id for job in self._state.running_jobs}
            self._listings = {id: each for id, each in self._listings.items() if id in running}
            synchroniser = self._folders.workspace(task.folder).synchroniser
            job, limit = self._state.job(task.job), self._state.spec.sync_limit
            is_restart = task.running or (job is not None and job.attempt > 1)
            listing = asyncio.ensure_future(synchroniser.list_home(limit, is_restart))
            listing.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._listings[task.job] = task.version, listing
        found = await asyncio.shield(self._listings[task.job][1])
        if unreadable := [f"{path}: {why}" for path, why in found.workdir.unreadable.items()]:
            message = f"Some of {task.folder} cannot be read, so the nodes lack it"
            self._say_once("unreadable", f"{message} ({first_few(unreadable, '; ')}).", task.job)
        return found

    async def _collect(self, task: Collect) -> TransferDone:
        unfetched = UnfetchedResults(self._folders.session_folder, task.node, task.folder)
        try:
            done = await self._collect_from_node(task)
        except Hopeless:
            if not (task.final and unfetched.exists):
                raise
            done = await self._collect_unfetched(task, unfetched)
            if not unfetched.is_complete:  # its ranks were still at work
                await unfetched.remove()
                raise
        await unfetched.remove()
        return done

    async def _collect_unfetched(self, task: Collect, unfetched: UnfetchedResults) -> TransferDone:
        """The node's allocation is over, and this is what its agent saved while we were away."""
        workspace, fetched = self._folders.workspace(task.folder), Fetched()
        named = (*task.outputs, task.checkpoints)
        inside = tuple(path for path in named if path and not is_outside(path))
        selection = replace(
            self._selection(task),
            outputs=inside if task.outputs else None,
            with_loop_checkpoints=True,
            partial=True,
        )
        try:
            await workspace.synchroniser.collect(
                task.node, local(unfetched.path), selection, fetched
            )
        except FileError as error:
            raise FileError(f"{error} (a copy of them is in {unfetched.path})") from None
        finally:
            self._tell_fetched(task, fetched)
        return TransferDone(files=fetched.files, missing=await workspace.missing(task.outputs))

    async def _collect_from_node(self, task: Collect) -> TransferDone:
        node, workspace = task.node, self._folders.workspace(task.folder)
        saved, fetched, failure = None, Fetched(), None
        if task.checkpoints and task.final:
            try:
                saved = await self._backup.back_up(task)
            except FileError as error:  # the results may still fit
                failure = error
        is_shared = self._folders.known_path(node, task.folder) == task.folder
        if not is_shared or any(map(is_outside, task.outputs)):
            async with self._folders.connect(node) as host:
                copy = await self._folders.locate(node, host, task.folder)
                try:
                    if task.leaving and not is_shared:
                        await workspace.synchroniser.remove_env_files(node, copy)
                    await workspace.collect(node, copy, self._selection(task), fetched)
                finally:
                    self._tell_fetched(task, fetched)
                if fetched.copy_damaged and not task.final:
                    await self._repair(task, copy)
        if failure:
            raise failure
        missing = await workspace.missing(task.outputs) if task.final else ()
        return TransferDone(files=fetched.files, saved=saved, missing=missing)

    async def _repair(self, task: Collect, copy: Location) -> None:
        """Ranks are at work in the copy, so it gets only the files that it lacks."""
        synchroniser = self._folders.workspace(task.folder).synchroniser
        listing = synchroniser.list_home(self._state.spec.sync_limit, is_restart=True)
        sent = await synchroniser.stage(task.node, copy, listing, running=True, only_missing=True)
        await self._restore_uploads(task.node, task.folder, copy)
        if sent.files:
            message = (
                f"Files were removed from {task.node}'s copy of {task.folder}, as by a cleaner of "
                f"the temp folder, so {counted(sent.files, 'file')} went there again."
            )
            self._post(Noted("copy_restored", message, task.node, task.job or None))

    async def _restore_uploads(self, node: str, folder: str, copy: Location) -> None:
        synchroniser = self._folders.workspace(folder).synchroniser
        for upload in [each.spec for each in reversed(self._state.files.uploads)]:
            target = copy / upload.target
            if upload.folder == folder and upload.node is None and _is_inside(target, copy):
                source = await uploads.missing_at(await uploads.read_source(upload.source), target)
                moment = int(upload.time * 1e9)
                await uploads.send_into_copy(
                    source, target, copy, node, synchroniser, moment, spare_changes=False
                )

    def _selection(self, task: Collect) -> Selection:
        """What `outputs` leaves out is passed on between nodes, while there is a later rank."""
        has_readers = not task.ended or (len(self._state.nodes) > 1 and not self._state.stopping)
        job, beside = self._state.job(task.job), set()
        if job and job.oldest_beside:
            beside = set(range(job.oldest_beside, self._state.jobs_made + 1)) - {job.id}
        return Selection(
            run_id(self._session_id, task.job),
            task.outputs or None,
            running=task.running,
            ended=task.ended,
            beside=frozenset(run_id(self._session_id, other) for other in beside),
            relay_bytes=self._state.spec.sync_limit if has_readers else 0,
        )

    async def _deliver(self, task: Deliver) -> str:
        node, upload = task.node, task.upload
        source = await uploads.read_source(upload.source)
        self._tell_credentials(upload.source, source.credentials, None)
        moment = int(upload.time * 1e9)
        sent = source.changed_since(moment) if task.again else source
        async with self._folders.connect(node) as host:
            copy = await self._folders.locate(node, host, upload.folder)
            target = copy / upload.target
            if copy.path != upload.folder and _is_inside(target, copy):
                synchroniser = self._folders.workspace(upload.folder).synchroniser
                await uploads.send_into_copy(
                    sent, target, copy, node, synchroniser, moment, spare_changes=task.again
                )
            else:
                await uploads.send(sent, target, f"{self._session_id}-{node}")
        return source.fingerprint

    def _tell_sent(self, task: Stage, sent: Sent) -> None:
        message = f"{task.node} does not share {task.folder}, so it has a copy"
        if sent.files or (task.job, task.node) not in self._said:
            self._said.add((task.job, task.node))
            news = f"{counted(sent.files, 'file')} sent"
            self._post(Noted("synced", f"{message} ({news}).", task.node, task.job))
        self._tell_credentials(task.folder, sent.credentials, task.job)

    def _tell_credentials(self, folder: str, paths: list[str], job: int | None) -> None:
        if paths:
            self._say_once("credentials", credentials.notice(folder, paths), job)

    def _tell_fetched(self, task: Collect, fetched: Fetched) -> None:
        job = task.job or None
        if fetched.files and task.final:
            what = f"{counted(fetched.files, 'file')} ({size_in_words(fetched.bytes)})"
            self._post(Noted("fetched", f"{what} came home from {task.node}.", task.node, job))
        if fetched.other_versions:
            self._say_once("file_conflict", fetched.notice, job)
        if fetched.left and not task.ended and not task.running:
            message = (
                f"Other nodes will not see {first_few(fetched.left)} on {task.node}, since "
                "`outputs` leaves it out and it is over `sync_limit`."
            )
            self._say_once("output_left", message, job, warning=True)

    def _say_once(self, kind: str, message: str, job: int | None, warning: bool = False) -> None:
        if (job or 0, message) not in self._said:
            self._said.add((job or 0, message))
            self._post(Noted(kind, message, job=job, warning=warning))


def _is_inside(target: Location, folder: Location) -> bool:
    return f"{target.path}/".startswith(f"{folder.path}/")
