"""Decides what is staged and collected, when a worker may start, and when a node may go.

Each turn works out the tasks that the state calls for, and starts those that are not under way.
So a task that failed, or that an earlier controller began, needs no memory of why it was wanted.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from clustersession.model.orders import NO_JOB, WorkerOrder
from clustersession.model.paths import is_outside
from clustersession.scheduler import files_outcomes, files_release, files_uploads
from clustersession.scheduler.files_state import (
    BackUpCheckpoint,
    CancelTransfer,
    Collect,
    FileTask,
    JobCopy,
    NodeFiles,
    RestoreCheckpoint,
    Stage,
    StartTransfer,
    Transfer,
    key_of,
)
from clustersession.scheduler.state import Elastic, JobRecord, State, WorkerRecord
from clustersession.scheduler.turn import Turn


@dataclass(frozen=True)
class _JobUse:
    job: JobRecord
    version: int
    workers: dict[str, list[WorkerRecord]]  # by node


@dataclass(frozen=True)
class _Use:
    """Which workers use files just now."""

    jobs: dict[int, _JobUse]  # those that run, by id
    version: int  # the newest of theirs
    serviced: set[str]  # nodes with workers that outlive jobs

    def workers_at(self, node: str, copy: JobCopy) -> list[WorkerRecord]:
        return self.jobs[copy.job].workers.get(node, []) if copy.job in self.jobs else []

    def is_running(self, node: str, copy: JobCopy) -> bool:
        if copy.job == NO_JOB:
            return node in self.serviced
        staged = (w for w in self.workers_at(node, copy) if w.id <= copy.staged)
        return not all(worker.status.gone for worker in staged)


def reconcile(turn: Turn) -> None:
    state, files = turn.state, turn.state.files
    tasks: list[FileTask] = []
    if state.spec.remote or files.uploads:
        for node in state.nodes.values():
            if node.allocation and node.name not in files.nodes and node.phase != "releasing":
                files.nodes[node.name] = NodeFiles(node.allocation)
        tasks += files_uploads.tasks(state)
    if state.spec.remote:
        use = _use_of(state)
        _review_copies(turn, use)
        for own in use.jobs.values():
            tasks += _stage_tasks(turn, use, own)
        tasks += _collect_tasks(turn, use)
        for own in use.jobs.values():
            tasks += _checkpoint_tasks(turn, own)
    tasks += files_release.review(turn)
    released = set(files.released)
    _run(turn, [task for task in tasks if task.node in files.nodes and task.node not in released])


def with_files(state: State, node: str, order: WorkerOrder) -> WorkerOrder:
    """A job's order as it reads on the worker's node, held back until its files are there."""
    if not state.spec.remote or order.label.job == NO_JOB:
        return order
    files, folder = state.files.nodes.get(node), order.program.folder
    copy = files and files.copy_for(order.label.job, folder)
    if not files or not copy or copy.staged < order.id:
        return replace(order, staging=True)
    if (path := files.paths.get(folder, folder)) != folder:
        order = replace(order, program=replace(order.program, folder=path))
    if copy.refusal:
        return replace(order, refusal=copy.refusal)
    worker = order.loop_order and state.worker(order.id)
    if order.loop_order and worker and _awaited_restore(files, copy, worker):
        return replace(order, loop_order=replace(order.loop_order, seat=None))
    return order


def is_collected(turn: Turn, job: JobRecord) -> bool:
    """Whether an ended job's results are home, as far as waiting for them can help."""
    copies = {
        name: copy
        for name, files in turn.state.files.nodes.items()
        if (copy := files.copy_for(job.id, job.spec.program.folder)) and not files.left_behind
    }
    if coming := [name for name, copy in copies.items() if copy.has_results and not copy.problem]:
        job.waiting = f"Its results are being fetched from {coming[0]}."
        return False
    job.waiting = ""
    reports = [copy.missing for copy in copies.values() if copy.missing is not None]
    if reports and not any(copy.problem for copy in copies.values()):
        for output in job.spec.outputs:
            if all(output in missing for missing in reports):
                job.warning = f"Job {job.id} made no {output}, which is among its outputs."
                turn.note("output_missing", job.warning, job=job.id)
    return True


def awaits_backup(state: State, job: JobRecord, node: str) -> bool:
    """Whether the node has written a checkpoint that would not outlive it yet."""
    files = state.files.nodes.get(node)
    copy = files and files.copy_for(job.id, job.spec.program.folder)
    steps = job.elastic.written.get(node) if job.elastic else None
    if not files or not copy or steps is None:
        return False
    return _needs_backup(files, copy) and steps != copy.backed_up


def _use_of(state: State) -> _Use:
    jobs = {job.id: _use_by(state, job) for job in state.running_jobs}
    serviced = {w.node for each in state.services.values() for w in each.all_workers.values()}
    return _Use(jobs, max((own.version for own in jobs.values()), default=0), serviced)


def _use_by(state: State, job: JobRecord) -> _JobUse:
    users, workers = list(job.workers.values()), defaultdict(list)
    for service in state.services.values():
        if job.workers and service.works_for(job):
            users += service.all_workers.values()
    for worker in users:
        if (node := state.nodes.get(worker.node)) and node.phase != "releasing":
            workers[worker.node].append(worker)
    if users and job is state.first_job and not job.outcome:  # so that a spare lacks only the news
        for node in state.nodes.values():
            if node.spare and node.phase == "ready" and not node.silent:
                workers.setdefault(node.name, [])
    return _JobUse(job, max((worker.id for worker in users), default=0), workers)


def _review_copies(turn: Turn, use: _Use) -> None:
    """Make the running jobs' copies, and drop those that have no further use."""
    for own in use.jobs.values():
        job = own.job
        for files in (turn.state.files.nodes[name] for name in own.workers):
            if not files.copy_for(job.id, job.spec.program.folder):
                files.copies.append(JobCopy(job.id, job.spec.program.folder, job.spec.outputs))
    for name, files in turn.state.files.nodes.items():
        for copy in list(files.copies):
            if copy.job in use.jobs and (elastic := use.jobs[copy.job].job.elastic):
                _note_checkpoints(copy, elastic, use.workers_at(name, copy))
            if use.is_running(name, copy):
                _note_ranks(turn, files, copy)
            elif not copy.has_results and copy.job not in use.jobs:
                files.copies.remove(copy)


def _note_checkpoints(copy: JobCopy, elastic: Elastic, workers: list[WorkerRecord]) -> None:
    """The session's own need no copying from a node that writes them into the session's folder."""
    if not elastic.kept_in:
        copy.checkpoints = elastic.checkpoints
    elif loop := next((w.loop for w in workers if w.loop and w.loop.kept_in), None):
        copy.checkpoints = "" if loop.checkpoints == loop.kept_in else loop.checkpoints


def _note_ranks(turn: Turn, files: NodeFiles, copy: JobCopy) -> None:
    is_copied = files.paths.get(copy.folder, copy.folder) != copy.folder
    if not copy.has_results and (is_copied or copy.outputs or _needs_backup(files, copy)):
        copy.has_results, copy.interval = True, files_outcomes.SHORTEST_INTERVAL
        copy.fetch_at = turn.now + copy.interval


def _stage_tasks(turn: Turn, use: _Use, own: _JobUse) -> Iterator[Stage]:
    state, job = turn.state, own.job
    if job.outcome or not _is_staging(state, own) or _awaits_results(state, use, own):
        return
    folder, outputs = job.spec.program.folder, job.spec.outputs
    refusals = {name: files_uploads.refusal(state, name) for name in own.workers}
    # A delivery may find that its source has changed, and then all the nodes are owed it again.
    if any(files_uploads.owed_to(state, name) for name in own.workers if not refusals[name]):
        return
    for name in own.workers:
        files = state.files.nodes[name]
        copy = files.copy_for(job.id, folder)
        if copy is None or copy.staged >= own.version:
            continue
        if refusals[name]:
            copy.staged, copy.refusal = own.version, refusals[name]
        elif files.paths.get(folder) == folder and not any(map(is_outside, outputs)):
            copy.staged, copy.refusal, copy.collected = own.version, None, own.version
            _note_ranks(turn, files, copy)
        else:
            yield Stage(name, job.id, folder, own.version, outputs, use.is_running(name, copy))


def _is_staging(state: State, own: _JobUse) -> bool:
    copies = (copy for name in own.workers for copy in state.files.nodes[name].copies)
    return any(copy.job == own.job.id and copy.staged < own.version for copy in copies)


def _awaits_results(state: State, use: _Use, own: _JobUse) -> bool:
    """Whether some node holds files that must be part of this version.

    Those of a job that runs beside it are not, unless they lie in a copy that it is about to use.
    """
    return any(
        copy.folder == own.job.spec.program.folder
        and (copy.job == own.job.id or copy.job not in use.jobs or name in own.workers)
        and _is_behind(files, copy, own.version)
        and _is_awaited(state, name)
        for name, files in state.files.nodes.items()
        for copy in files.copies
    )


def _is_behind(files: NodeFiles, copy: JobCopy, version: int) -> bool:
    is_copied = files.paths.get(copy.folder, copy.folder) != copy.folder
    return is_copied and copy.has_results and copy.collected < version


def _is_awaited(state: State, name: str) -> bool:
    """A job does not stand still for a node that is out of reach, unless it left as planned."""
    node, files = state.nodes.get(name), state.files.nodes[name]
    if node is None or files.left_behind:
        return False
    if node.phase == "releasing":
        return not (files.abrupt and files_release.link_failure(state, name))
    return not (node.silent and files_release.link_failure(state, name))


def _collect_tasks(turn: Turn, use: _Use) -> Iterator[Collect]:
    state = turn.state
    staging = {id for id, own in use.jobs.items() if _is_staging(state, own)}
    for name, files in state.files.nodes.items():
        leaving = files_release.is_leaving(state, name)
        if leaving and not files.processes_ended:
            continue
        for copy in files.copies:
            running = use.is_running(name, copy)
            if not copy.has_results or (running and not _is_due(turn, use, files, copy, staging)):
                continue
            others = (c for c in files.copies if c.folder == copy.folder and c.job != NO_JOB)
            yield Collect(
                name,
                copy.job,
                copy.folder,
                use.version,
                copy.outputs,
                copy.checkpoints if _needs_backup(files, copy) else "",
                running=running or any(use.is_running(name, other) for other in others),
                final=not running,
                ended=not running
                and (copy.job not in use.jobs or bool(use.jobs[copy.job].job.outcome)),
                leaving=leaving,
            )


def _is_due(turn: Turn, use: _Use, files: NodeFiles, copy: JobCopy, staging: set[int]) -> bool:
    """While ranks run, their files are fetched now and then, in case their node dies."""
    own = use.jobs.get(copy.job)
    if _is_behind(files, copy, own.version if own else use.version):
        return True
    is_staging = copy.job in staging if own else bool(staging)
    if is_staging or files.paths.get(copy.folder, copy.folder) == copy.folder:
        return False
    if own is None and any(c.job in use.jobs and c.folder == copy.folder for c in files.copies):
        return False  # the job's own fetches cover the folder, and keep to its outputs
    return turn.passed(copy.fetch_at)


def _checkpoint_tasks(turn: Turn, own: _JobUse) -> Iterator[FileTask]:
    state, job = turn.state, own.job
    if job.elastic is None:
        return
    folder, unsafe, restores = job.spec.program.folder, False, []
    stuck: set[str] = set()  # nodes whose newest checkpoint cannot be copied
    for name, files in state.files.nodes.items():
        if (copy := files.copy_for(job.id, folder)) is None:
            continue
        steps, leaving = job.elastic.written.get(name), files_release.is_leaving(state, name)
        if not _needs_backup(files, copy):
            if steps is not None and steps != copy.backed_up:
                copy.backed_up = steps
                files_outcomes.note_saved(turn, job, steps)
        elif leaving:  # its last fetch brings its last checkpoint
            unsafe |= copy.has_results and not copy.problem and _is_awaited(state, name)
        elif steps is not None and steps != copy.backed_up:
            yield BackUpCheckpoint(name, job.id, folder, copy.checkpoints, steps)
            failed = state.files.transfer(BackUpCheckpoint, name, job.id, folder)
            if failed and failed.cause == "file":
                stuck.add(name)
            else:
                unsafe |= _is_awaited(state, name)
        for worker in own.workers.get(name, ()):
            if attempt := _awaited_restore(files, copy, worker):
                restores.append(RestoreCheckpoint(name, job.id, folder, copy.checkpoints, attempt))
    if not unsafe:
        yield from (task for task in restores if not stuck or task.node in stuck)


def _needs_backup(files: NodeFiles, copy: JobCopy) -> bool:
    is_copied = files.paths.get(copy.folder, copy.folder) != copy.folder
    return bool(copy.checkpoints) and (is_copied or is_outside(copy.checkpoints))


def _awaited_restore(files: NodeFiles, copy: JobCopy, worker: WorkerRecord) -> int | None:
    """A rank 0 without the state will look for a checkpoint, so its seat waits for that."""
    seat = worker.seat
    if seat is None or seat.rank != 0 or worker.loop is None or worker.holds or not worker.alive:
        return None
    return seat.attempt if _needs_backup(files, copy) and copy.restored < seat.attempt else None


def _run(turn: Turn, tasks: list[FileTask]) -> None:
    files, wanted = turn.state.files, {key_of(task): task for task in tasks}
    for key in [key for key in files.transfers if key not in wanted]:
        transfer = files.transfers[key]
        # A fetch that is no longer due may as well finish, if its node is staying.
        may_finish = isinstance(transfer.task, Collect) and transfer.retry_at is None
        if may_finish and not files_release.is_leaving(turn.state, transfer.task.node):
            continue
        del files.transfers[key]
        if transfer.retry_at is None:
            turn.effects.append(CancelTransfer(transfer.id))
    for key, task in wanted.items():
        last = files.transfers.get(key)
        if last and (
            last.retry_at is None or (last.task == task and not turn.passed(last.retry_at))
        ):
            continue
        files.transfers_made += 1
        fresh = Transfer(files.transfers_made, task, turn.now)
        files.transfers[key] = (
            replace(last, id=fresh.id, task=task, started_at=turn.now, retry_at=None)
            if last
            else fresh
        )
        turn.effects.append(StartTransfer(fresh.id, task))
